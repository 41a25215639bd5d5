{{- range $name, $spec := .Values.subscriptions }}
---
apiVersion: pulse-operator.dev/v1alpha1
kind: PulseSubscription
metadata:
  name: {{ $name | quote }}
spec: {{- mustMergeOverwrite (deepCopy $.Values.common) $spec | toYaml | nindent 2 }}
{{- end }}
