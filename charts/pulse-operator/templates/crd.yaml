{{- /* Here and not in the chart's crds/ folder, which Helm never upgrades. */ -}}
{{- if .Values.crds.install }}
{{- /* Deleting a CRD deletes every resource of its kind, and with them the workers. */}}
{{- $annotations := dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Delete=false,Prune=false" }}
{{- $metadata := dict "annotations" $annotations "labels" (include "pulse-operator.labels" . | fromYaml) }}
{{- range .Files.Get "files/pulsesubscriptions.yaml" | splitList "\n---\n" }}
---
{{ merge (fromYaml .) (dict "metadata" $metadata) | toYaml }}
{{- end }}
{{- end }}
