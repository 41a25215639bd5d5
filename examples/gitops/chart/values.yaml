# What every subscription's spec starts from.
common:
  mongodb: {secretRef: {name: mongodb}}
  consumerGroup: billing
  sink: {url: "http://billing/events"}

# The rest of each spec, by resource name.
subscriptions:
  orders: {topic: order.created}
  refunds: {topic: order.refunded}
