apiVersion: pulse-operator.dev/v1alpha1
kind: PulseSubscription
metadata: {name: billing-orders}
spec:
  mongodb: {secretRef: {name: mongodb}}
  consumerGroup: billing
  topic: order.created
  configVersion: 1
  maxRetries: 5
  sink:
    url: http://billing/events
    headers:
      - {name: Authorization, secretRef: {name: billing-token, key: header}}
