{{/* What the operator does in each namespace that it serves. */}}
{{- define "pulse-operator.rules" -}}
- apiGroups: [pulse-operator.dev]
  resources: [pulsesubscriptions, pulseworkerpools]
  verbs: [get, list, watch, patch]
- apiGroups: [pulse-operator.dev]
  resources: [pulsesubscriptions/status, pulseworkerpools/status]
  verbs: [patch]
# Needed to set owner references that block deletion.
- apiGroups: [pulse-operator.dev]
  resources: [pulsesubscriptions/finalizers, pulseworkerpools/finalizers]
  verbs: [update]
- apiGroups: [apps]
  resources: [deployments]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [secrets]
  verbs: [get]
- apiGroups: [events.k8s.io]
  resources: [events]
  verbs: [create, patch]
{{- end -}}

{{/* A role and its binding to the operator. Takes root, name, rules, and namespace for a Role. */}}
{{- define "pulse-operator.grant" -}}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) -}}
{{- $metadata := dict "name" .name "labels" (include "pulse-operator.labels" .root | fromYaml) -}}
{{- with .namespace }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules: {{- .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ .name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "pulse-operator.name" .root }}
    namespace: {{ .root.Release.Namespace | quote }}
{{- end -}}

{{- define "pulse-operator.clusterRules" -}}
{{ include "pulse-operator.rules" . }}
{{- if not .Values.clusterName }}
# Its UID names the cluster.
- apiGroups: [""]
  resources: [namespaces]
  resourceNames: [kube-system]
  verbs: [get]
{{- end }}
{{- end -}}

{{- define "pulse-operator.leaseRules" -}}
# Kubernetes cannot limit create to a name.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [pulse-operator]
  verbs: [get, update]
{{- end -}}
