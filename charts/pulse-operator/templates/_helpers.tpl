{{- define "pulse-operator.name" -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains "pulse" .Release.Name) -}}
{{- $name | trunc 53 | trimSuffix "-" -}}
{{- end -}}

{{/* Takes root, and app for the name label. */}}
{{- define "pulse-operator.selector" -}}
app.kubernetes.io/name: {{ .app }}
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
{{- end -}}

{{/* Takes root and name, and more labels if there are any. */}}
{{- define "pulse-operator.metadata" -}}
name: {{ .name }}
namespace: {{ .root.Release.Namespace | quote }}
labels: {{- merge (include "pulse-operator.labels" .root | fromYaml) (.labels | default dict) | toYaml | nindent 2 }}
{{- end -}}

{{- define "pulse-operator.labels" -}}
{{ include "pulse-operator.selector" (dict "root" . "app" "pulse-operator") }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end -}}

{{- define "pulse-operator.image" -}}
{{- $help := "Set image.repository. No image is published: run `docker build -t REGISTRY/pulse-operator:%s .` in the repository and push it." -}}
{{- required (printf $help .Chart.AppVersion) .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion -}}
{{- end -}}
