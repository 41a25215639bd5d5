# Generated from the chart by `make generate`.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: pulse
  namespace: "pulse-system"
  labels:
    app.kubernetes.io/name: pulse-operator
    app.kubernetes.io/instance: "pulse"
    app.kubernetes.io/version: "0.1.0"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/instance: pulse
    app.kubernetes.io/name: pulse-operator
    app.kubernetes.io/version: 0.1.0
  name: pulse.pulse-system
rules:
  - apiGroups: [pulse-operator.dev]
    resources: [pulsesubscriptions, pulseworkerpools]
    verbs: [get, list, watch, patch]
  - apiGroups: [pulse-operator.dev]
    resources: [pulsesubscriptions/status, pulseworkerpools/status]
    verbs: [patch]
  # Needed to set owner references that block deletion.
  - apiGroups: [pulse-operator.dev]
    resources: [pulsesubscriptions/finalizers, pulseworkerpools/finalizers]
    verbs: [update]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
  # Its UID names the cluster.
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [kube-system]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: pulse
    app.kubernetes.io/name: pulse-operator
    app.kubernetes.io/version: 0.1.0
  name: pulse.pulse-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: pulse.pulse-system
subjects:
  - kind: ServiceAccount
    name: pulse
    namespace: "pulse-system"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/instance: pulse
    app.kubernetes.io/name: pulse-operator
    app.kubernetes.io/version: 0.1.0
  name: pulse-leader
  namespace: pulse-system
rules:
  # Kubernetes cannot limit create to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [pulse-operator]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: pulse
    app.kubernetes.io/name: pulse-operator
    app.kubernetes.io/version: 0.1.0
  name: pulse-leader
  namespace: pulse-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: pulse-leader
subjects:
  - kind: ServiceAccount
    name: pulse
    namespace: "pulse-system"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pulse
  namespace: "pulse-system"
  labels:
    app.kubernetes.io/instance: pulse
    app.kubernetes.io/name: pulse-operator
    app.kubernetes.io/version: 0.1.0
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: pulse-operator
      app.kubernetes.io/instance: "pulse"
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: pulse
        app.kubernetes.io/name: pulse-operator
        app.kubernetes.io/version: 0.1.0
    spec:
      serviceAccountName: pulse
      # A Service named pulse would otherwise inject PULSE_* variables.
      enableServiceLinks: false
      securityContext:
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: pulse-operator
              app.kubernetes.io/instance: "pulse"
      containers:
        - name: operator
          image: "REGISTRY/pulse-operator:0.1.0"
          imagePullPolicy: IfNotPresent
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 3
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          args: [operator]
          env:
            - name: PULSE_WORKER_IMAGE
              value: "REGISTRY/pulse-operator:0.1.0"
            - name: PULSE_WORKER_IMAGE_PULL_POLICY
              value: IfNotPresent
            - name: PULSE_MAX_CONCURRENT_ROLLOUTS
              value: "5"
            - name: PULSE_ALLOW_AMBIENT_CREDENTIALS
              value: "false"
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: PULSE_LOG_FORMAT
              value: text
            - name: RUST_LOG
              value: "info"
          ports:
            - {name: metrics, containerPort: 8080}
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 20m
              memory: 64Mi
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        # In memory, since the MongoDB driver reads TLS keys from files.
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 64Mi}
