{{- $name := include "pulse-operator.name" . -}}
{{- /* Outside the release's namespace, names must differ from those of a like-named release elsewhere. */ -}}
{{- $qualified := printf "%s.%s" $name .Release.Namespace -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "pulse-operator.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{ include "pulse-operator.grant" (dict "root" . "name" (printf "%s-leader" $name) "namespace" .Release.Namespace "rules" (include "pulse-operator.leaseRules" .)) }}
{{- range .Values.watchNamespaces }}
{{ include "pulse-operator.grant" (dict "root" $ "name" $qualified "namespace" . "rules" (include "pulse-operator.rules" $)) }}
{{- else }}
{{ include "pulse-operator.grant" (dict "root" $ "name" $qualified "rules" (include "pulse-operator.clusterRules" $)) }}
{{- end }}
