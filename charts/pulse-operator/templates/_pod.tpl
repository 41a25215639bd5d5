{{/* What the operator's and the gateway's Deployments share. These take root, and app for the name label. */}}

{{- define "pulse-operator.podMetadata" -}}
labels: {{- merge (dict "app.kubernetes.io/name" .app) (include "pulse-operator.labels" .root | fromYaml) .root.Values.podLabels | toYaml | nindent 2 }}
{{- with .root.Values.podAnnotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{- define "pulse-operator.podSpec" -}}
# A Service named pulse would otherwise inject PULSE_* variables.
enableServiceLinks: false
securityContext: {{- toYaml .root.Values.podSecurityContext | nindent 2 }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "pulse-operator.selector" . | nindent 8 }}
{{- range $field := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
{{- with get $.root.Values $field }}
{{ dict $field . | toYaml }}
{{- end }}
{{- end }}
{{- end -}}

{{/* Also takes name and replicas. */}}
{{- define "pulse-operator.disruptionBudget" -}}
{{- if gt (int .replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "pulse-operator.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "pulse-operator.selector" . | nindent 6 }}
{{- end }}
{{- end -}}

{{/* The rest take the root alone. */}}

{{- define "pulse-operator.container" -}}
image: {{ include "pulse-operator.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
startupProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 120
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 3
  timeoutSeconds: 5
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end -}}

{{- define "pulse-operator.env" -}}
- name: PULSE_LOG_FORMAT
  value: {{ .Values.log.format }}
- name: RUST_LOG
  value: {{ quote .Values.log.level }}
{{- with .Values.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{- define "pulse-operator.tmp" -}}
# In memory, since the MongoDB driver reads TLS keys from files.
- name: tmp
  emptyDir: {medium: Memory, sizeLimit: 64Mi}
{{- end -}}
