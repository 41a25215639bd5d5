# Lets Kustomize follow a generated or prefixed Secret's name into a PulseSubscription.
nameReference:
  - kind: Secret
    fieldSpecs:
      - {kind: PulseSubscription, path: spec/mongodb/secretRef/name}
      - {kind: PulseSubscription, path: spec/sink/headers/secretRef/name}
      - {kind: PulseSubscription, path: spec/sink/signingSecretRef/name}
      - {kind: PulseSubscription, path: spec/sink/tlsSecretRef/name}
