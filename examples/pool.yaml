apiVersion: pulse-operator.dev/v1alpha1
kind: PulseWorkerPool
metadata:
  name: billing
spec:
  replicas: 2
---
apiVersion: pulse-operator.dev/v1alpha1
kind: PulseSubscription
metadata:
  name: billing-orders
spec:
  mongodb:
    secretRef:
      name: mongodb
  consumerGroup: billing
  topic: order.created
  sink:
    url: http://billing/events
  workers:
    pool: billing
---
apiVersion: pulse-operator.dev/v1alpha1
kind: PulseSubscription
metadata:
  name: billing-refunds
spec:
  mongodb:
    secretRef:
      name: mongodb
  consumerGroup: billing
  topic: order.refunded
  sink:
    url: http://billing/refunds
  workers:
    pool: billing
