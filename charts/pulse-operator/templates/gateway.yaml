{{- with .Values.gateway }}{{ if .enabled -}}
{{- $it := dict "root" $ "app" "pulse-gateway" "name" (printf "%s-gateway" (include "pulse-operator.name" $)) "replicas" .replicas -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "pulse-operator.metadata" $it | nindent 2 }}
spec:
  replicas: {{ .replicas }}
  selector:
    matchLabels: {{- include "pulse-operator.selector" $it | nindent 6 }}
  template:
    metadata: {{- include "pulse-operator.podMetadata" $it | nindent 6 }}
    spec:
      automountServiceAccountToken: false
      # The wait below, then a request's longest read and write.
      terminationGracePeriodSeconds: 40
      {{- include "pulse-operator.podSpec" $it | nindent 6 }}
      containers:
        - name: gateway
          {{- include "pulse-operator.container" $ | nindent 10 }}
          args:
            - gateway
            - --listen=:8080
            - --metrics-listen=:9464
            - {{ printf "--mongodb-uri-file=/var/run/secrets/pulse/mongodb/%s" .uriKey | quote }}
            - {{ ternary "--allow-anonymous" "--tokens-file=/var/run/secrets/pulse/tokens/tokens" .allowAnonymous }}
            {{- range .extraArgs }}
            - {{ quote . }}
            {{- end }}
          env: {{- include "pulse-operator.env" $ | nindent 12 }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: metrics, containerPort: 9464}
          # The Service goes on sending requests for a moment after the pod is told to stop.
          lifecycle:
            preStop: {sleep: {seconds: 5}}
          resources: {{- toYaml .resources | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: mongodb, mountPath: /var/run/secrets/pulse/mongodb, readOnly: true}
            {{- if not .allowAnonymous }}
            - {name: tokens, mountPath: /var/run/secrets/pulse/tokens, readOnly: true}
            {{- end }}
      volumes:
        {{- include "pulse-operator.tmp" $ | nindent 8 }}
        - {name: mongodb, secret: {secretName: {{ quote .mongodbSecret }}}}
        {{- if not .allowAnonymous }}
        - {name: tokens, secret: {secretName: {{ quote .tokensSecret }}}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "pulse-operator.metadata" $it | nindent 2 }}
spec:
  selector: {{- include "pulse-operator.selector" $it | nindent 4 }}
  ports:
    - {name: http, port: 80, targetPort: http}
{{- include "pulse-operator.disruptionBudget" $it }}
{{- end }}{{ end }}
