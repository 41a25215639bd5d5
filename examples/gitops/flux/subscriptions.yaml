# The subscriptions, from your own repository. Flux reads their conditions with no further setup.
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata: {name: subscriptions, namespace: flux-system}
spec:
  interval: 10m
  retryInterval: 1m # until the operator's release has installed the CRD
  sourceRef: {kind: GitRepository, name: flux-system}
  path: ./subscriptions/production
  targetNamespace: shop
  prune: true
  wait: true
  timeout: 15m # longer than a canary and its rollout
