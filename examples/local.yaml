# For `pulse worker -f examples/local.yaml`, with MongoDB and one of examples/handlers on this machine.
apiVersion: v1
kind: Secret
metadata: {name: mongodb}
stringData: {uri: "mongodb://127.0.0.1:27017/shop"}
---
apiVersion: pulse-operator.dev/v1alpha1
kind: PulseSubscription
metadata: {name: billing-orders}
spec:
  mongodb: {secretRef: {name: mongodb}}
  consumerGroup: billing
  topic: order.created
  offsetReset: earliest
  sink: {url: "http://127.0.0.1:8000/"}
