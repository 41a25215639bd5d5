{{- if and .Values.watchNamespaces (not .Values.clusterName) }}
{{- fail "Set clusterName: with watchNamespaces the operator may not read the UID of kube-system, which is the default. To keep that name, use the output of `kubectl get namespace kube-system -o jsonpath={.metadata.uid}`." }}
{{- end -}}
{{- $it := dict "root" . "app" "pulse-operator" "name" (include "pulse-operator.name" .) "replicas" .Values.replicas -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "pulse-operator.metadata" $it | nindent 2 }}
spec:
  replicas: {{ $it.replicas }}
  selector:
    matchLabels: {{- include "pulse-operator.selector" $it | nindent 6 }}
  template:
    metadata: {{- include "pulse-operator.podMetadata" $it | nindent 6 }}
    spec:
      serviceAccountName: {{ $it.name }}
      {{- include "pulse-operator.podSpec" $it | nindent 6 }}
      containers:
        - name: operator
          {{- include "pulse-operator.container" . | nindent 10 }}
          args: [operator]
          env:
            - name: PULSE_WORKER_IMAGE
              value: {{ .Values.workerImage | default (include "pulse-operator.image" .) | quote }}
            - name: PULSE_WORKER_IMAGE_PULL_POLICY
              value: {{ .Values.image.pullPolicy }}
            {{- with .Values.watchNamespaces }}
            - name: PULSE_WATCH_NAMESPACES
              value: {{ join "," . | quote }}
            {{- end }}
            {{- with .Values.clusterName }}
            - name: PULSE_CLUSTER_NAME
              value: {{ quote . }}
            {{- end }}
            - name: PULSE_MAX_CONCURRENT_ROLLOUTS
              value: {{ .Values.maxConcurrentRollouts | int | quote }}
            - name: PULSE_ALLOW_AMBIENT_CREDENTIALS
              value: {{ quote .Values.allowAmbientCredentials }}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            {{- include "pulse-operator.env" . | nindent 12 }}
          ports:
            - {name: metrics, containerPort: 8080}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes: {{- include "pulse-operator.tmp" . | nindent 8 }}
{{- include "pulse-operator.disruptionBudget" $it }}
