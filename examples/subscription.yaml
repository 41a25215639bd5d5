apiVersion: pulse-operator.dev/v1alpha1
kind: PulseSubscription
metadata:
  name: billing-orders
spec:
  mongodb:
    secretRef:
      name: mongodb # its key `uri` holds a MongoDB URI that names a database
  consumerGroup: billing
  topic: order.created
  sink:
    url: http://billing/events
