# One worker for each 1,000 owed events. Needs an adapter that serves the operator's metric as an
# external one, and a resource that leaves spec.workers.replicas out.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: billing-orders}
spec:
  scaleTargetRef: {apiVersion: pulse-operator.dev/v1alpha1, kind: PulseSubscription, name: billing-orders}
  minReplicas: 1
  maxReplicas: 10
  metrics:
    - type: External
      external:
        metric:
          name: pulse_subscription_backlog_events
          selector:
            matchLabels: {subscription_namespace: shop, subscription: billing-orders}
        target: {type: AverageValue, averageValue: "1000"}
