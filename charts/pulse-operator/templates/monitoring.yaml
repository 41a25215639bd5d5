{{- $name := include "pulse-operator.name" . -}}
{{- $it := dict "root" . "name" $name "labels" .Values.monitoring.labels -}}
{{- if .Values.monitoring.podMonitors }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "pulse-operator.metadata" $it | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/instance: {{ quote .Release.Name }}
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [pulse-operator, pulse-gateway]}
  podMetricsEndpoints:
    - port: metrics
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "pulse-operator.metadata" (merge (dict "name" (printf "%s-workers" $name)) $it) | nindent 2 }}
spec:
  namespaceSelector: {{ ternary (dict "any" true) (dict "matchNames" .Values.watchNamespaces) (empty .Values.watchNamespaces) | toJson }}
  selector:
    matchLabels:
      app.kubernetes.io/name: pulse-worker
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_pulse_operator_dev_track], targetLabel: track}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "pulse-operator.metadata" $it | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "pulse-operator.metadata" (dict "root" . "name" (printf "%s-dashboard" $name) "labels" (merge (dict "grafana_dashboard" "1") .Values.monitoring.labels)) | nindent 2 }}
data:
  pulse.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
