# From zero to ten workers. The operator counts the backlog, so it is known with no worker running.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: billing-orders}
spec:
  scaleTargetRef: {apiVersion: pulse-operator.dev/v1alpha1, kind: PulseSubscription, name: billing-orders}
  minReplicaCount: 0
  maxReplicaCount: 10
  # Longer than the 120 s for which workers look for events that commit late.
  cooldownPeriod: 300
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://PROMETHEUS:9090
        query: max(pulse_subscription_backlog_events{subscription_namespace="shop",subscription="billing-orders"})
        threshold: "1000"
        # A backlog that cannot be counted is not an empty one.
        ignoreNullValues: "false"
