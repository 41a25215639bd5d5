{{- define "pulse-operator.name" -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains "pulse" .Release.Name) -}}
{{- $name | trunc 56 | trimSuffix "-" -}}
{{- end -}}

{{- define "pulse-operator.selector" -}}
app.kubernetes.io/name: pulse-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "pulse-operator.labels" -}}
{{ include "pulse-operator.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end -}}

{{- define "pulse-operator.image" -}}
{{- $help := "Set image.repository. No image is published: run `docker build -t REGISTRY/pulse-operator:%s .` in the repository and push it." -}}
{{- required (printf $help .Chart.AppVersion) .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion -}}
{{- end -}}
