# Adds the health check to Argo CD's configuration. List this folder under `components` in the
# kustomization that installs Argo CD.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: argocd-cm
    behavior: merge
    files:
      - resource.customizations.health.pulse-operator.dev_PulseSubscription=health.lua
      - resource.customizations.health.pulse-operator.dev_PulseWorkerPool=health.lua
