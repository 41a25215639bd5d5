# The operator, from a chart that you have pushed:
#   helm package charts/pulse-operator && helm push pulse-operator-0.1.0.tgz oci://REGISTRY/charts
apiVersion: source.toolkit.fluxcd.io/v1
kind: OCIRepository
metadata: {name: pulse-operator, namespace: flux-system}
spec:
  interval: 1h
  url: oci://REGISTRY/charts/pulse-operator
  ref: {tag: 0.1.0}
  layerSelector:
    mediaType: application/vnd.cncf.helm.chart.content.v1.tar+gzip
    operation: copy
---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata: {name: pulse, namespace: flux-system}
spec:
  interval: 1h
  chartRef: {kind: OCIRepository, name: pulse-operator}
  releaseName: pulse
  targetNamespace: pulse-system
  install: {createNamespace: true}
  values:
    image: {repository: REGISTRY/pulse-operator}
