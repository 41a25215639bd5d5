apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
# A generated Secret's name changes with its value, so a new token goes through a canary.
secretGenerator:
  - name: billing-token
    literals: [header=Bearer replace-me]
patches:
  - target: {kind: PulseSubscription}
    patch: |-
      - {op: add, path: /spec/workers, value: {replicas: 2}}
      - {op: add, path: /spec/rollout, value: {canary: {manual: true}}}
