image:
  # Required. No image is published: build the repository's Dockerfile and push it to your registry.
  repository: ""
  # The chart's appVersion when empty.
  tag: ""
  # Also used for the workers.
  pullPolicy: IfNotPresent
# For the operator's pods. Workers get theirs from their namespace's service account, or from
# spec.workers.podTemplate.
imagePullSecrets: []

# The workers' default image. When empty it is the operator's, so that upgrading the chart rolls
# out every subscription. Set it to upgrade the two separately.
workerImage: ""
# How many subscriptions and pools move to a new default image at a time.
maxConcurrentRollouts: 5

# One replica leads and the others stand by. More than one also gets a disruption budget.
replicas: 1

# The namespaces to serve, which must exist. Empty means all, with a ClusterRole. Otherwise the
# chart makes Roles only, and needs clusterName.
watchNamespaces: []
# Tells this cluster's resources from another's in a shared database. When empty it is the UID of
# the namespace kube-system. Do not change it later: it is stored as part of each owner's name.
clusterName: ""

# Lets a MongoDB URI in a Secret name a file, a socket or the pod's OIDC identity. The operator would
# then use its own on behalf of anyone who can create a PulseSubscription.
allowAmbientCredentials: false

crds:
  # Installs and upgrades the CRD with the release; uninstalling keeps it. Turn it off for a second
  # release in one cluster, or after `kubectl apply -f crds`.
  install: true

# Publishing over HTTP: see docs/publishing.md. Both Secrets are in the release's namespace.
gateway:
  enabled: false
  replicas: 2
  # Its key uriKey holds the URI. It may also have ca.crt, tls.crt and tls.key.
  mongodbSecret: mongodb
  uriKey: uri
  # Its key "tokens" has a line NAME TOKEN [TOPIC…] for each token.
  tokensSecret: pulse-gateway
  # Lets anybody who can reach the Service publish to any topic, with no token.
  allowAnonymous: false
  # More options of `pulse gateway`, such as --envelope=echoes.
  extraArgs: []
  resources:
    requests: {cpu: 20m, memory: 32Mi}
    limits: {memory: 512Mi}

monitoring:
  # PodMonitors for the operator, the workers and the gateway. Needs the Prometheus operator.
  podMonitors: false
  # A PrometheusRule with files/alerts.yaml. Needs the Prometheus operator.
  alerts: false
  # A ConfigMap with files/dashboard.json, for Grafana's sidecar.
  dashboard: false
  # Added to those objects, so that your Prometheus selects them.
  labels: {}

log:
  # text or json
  format: text
  # A level, or a filter such as "info,pulse=debug".
  level: info

resources:
  requests: {cpu: 20m, memory: 64Mi}
  limits: {memory: 512Mi}

serviceAccount:
  annotations: {}
# These apply to the operator and the gateway. Metrics are at /metrics on the port named metrics.
podAnnotations: {}
podLabels: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
extraEnv: []
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
