{{- /* Here and not in the chart's crds/ folder, which Helm never upgrades. */ -}}
{{- if .Values.crds.install }}
{{- $crd := .Files.Get "files/pulsesubscriptions.yaml" | fromYaml }}
{{- if ne (toString $crd.kind) "CustomResourceDefinition" }}
{{- fail "files/pulsesubscriptions.yaml is a symbolic link to the repository's crds/, and it was not followed. Install the output of `helm package`, or apply crds/ yourself and set crds.install=false." }}
{{- end }}
{{- /* Deleting a CRD deletes every resource of its kind, and with them the workers. */}}
{{- $annotations := dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Delete=false,Prune=false" }}
{{- $metadata := dict "annotations" $annotations "labels" (include "pulse-operator.labels" . | fromYaml) }}
{{- merge $crd (dict "metadata" $metadata) | toYaml }}
{{- end }}
