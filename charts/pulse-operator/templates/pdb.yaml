{{- if gt (int .Values.replicas) 1 -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "pulse-operator.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "pulse-operator.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "pulse-operator.selector" . | nindent 6 }}
{{- end }}
