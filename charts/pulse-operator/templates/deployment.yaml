{{- if and .Values.watchNamespaces (not .Values.clusterName) }}
{{- fail "Set clusterName: with watchNamespaces the operator may not read the UID of kube-system, which is the default. To keep that name, use the output of `kubectl get namespace kube-system -o jsonpath={.metadata.uid}`." }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "pulse-operator.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "pulse-operator.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {{- include "pulse-operator.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "pulse-operator.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "pulse-operator.name" . }}
      # A Service named pulse would otherwise inject PULSE_* variables.
      enableServiceLinks: false
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      containers:
        - name: operator
          image: {{ include "pulse-operator.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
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
            - name: PULSE_LOG_FORMAT
              value: {{ .Values.log.format }}
            - name: RUST_LOG
              value: {{ quote .Values.log.level }}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 8080}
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
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        # In memory, since the MongoDB driver reads TLS keys from files.
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 64Mi}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "pulse-operator.selector" . | nindent 14 }}
      {{- range $field := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
