{{- if .Values.hub.enabled }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "gpuwatch.name" . }}-hub
  labels: {{- include "gpuwatch.labels" . | nindent 4 }}
  annotations: {{ toJson (.Values.hub.service.annotations | default dict) }}
spec:
  type: {{ .Values.hub.service.type }}
  {{- with .Values.hub.service.ipFamilyPolicy }}
  ipFamilyPolicy: {{ . }}
  {{- end }}
  selector: {{- include "gpuwatch.labels" . | nindent 4 }}
    app.kubernetes.io/component: hub
  ports:
    - {name: http, port: {{ .Values.hub.service.port }}, targetPort: http}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "gpuwatch.name" . }}-hub
  labels: {{- include "gpuwatch.labels" . | nindent 4 }}
spec:
  replicas: 1  # it has one database, and agents spool while it restarts
  serviceName: {{ include "gpuwatch.name" . }}-hub
  selector:
    matchLabels: {{- include "gpuwatch.labels" . | nindent 6 }}
      app.kubernetes.io/component: hub
  template:
    metadata:
      labels: {{- include "gpuwatch.labels" . | nindent 8 }}
        app.kubernetes.io/component: hub
        {{- include "gpuwatch.more" .Values.hub.podLabels | nindent 8 }}
      annotations:
        checksum/config: {{ toToml .Values.hub.config | sha256sum }}
        kubectl.kubernetes.io/default-container: hub
        {{- include "gpuwatch.more" .Values.hub.podAnnotations | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.hub.nodeSelector }}
      tolerations: {{ toJson .Values.hub.tolerations }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers: {{ toJson (.Values.hub.initContainers | default list) }}
      containers:
        - name: hub
          {{- include "gpuwatch.container" . | nindent 10 }}
          args: [hub, --listen, "[::]:9481", --config, /etc/gpuwatch/hub.toml]
          ports:
            - {name: http, containerPort: 9481}
          env:
            {{- include "gpuwatch.secretEnv" (list . "GPUWATCH_TOKEN" "token") | nindent 12 }}
            {{- include "gpuwatch.secretEnv" (list . "GPUWATCH_READ_TOKEN" "read-token") | nindent 12 }}
            {{- include "gpuwatch.secretEnv" (list . "GPUWATCH_INGEST_TOKEN" "ingest-token") | nindent 12 }}
            {{- include "gpuwatch.secretEnv" (list . "GPUWATCH_SLACK_WEBHOOK" "slack-webhook") | nindent 12 }}
            {{- with include "gpuwatch.externalUrl" . }}
            - {name: GPUWATCH_EXTERNAL_URL, value: {{ quote . }}}
            {{- end }}
            {{- include "gpuwatch.more" .Values.hub.extraEnv | nindent 12 }}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          resources: {{ toJson .Values.hub.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/gpuwatch, readOnly: true}
            - {name: data, mountPath: /var/lib/gpuwatch}
            - {name: scratch, mountPath: /tmp}
            {{- include "gpuwatch.more" .Values.hub.extraVolumeMounts | nindent 12 }}
        {{- include "gpuwatch.more" .Values.hub.sidecars | nindent 8 }}
      volumes:
        - name: config
          configMap: {name: {{ include "gpuwatch.name" . }}}
        - name: scratch  # SQLite sorts large reports there
          emptyDir: {}
        {{- include "gpuwatch.more" .Values.hub.extraVolumes | nindent 8 }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.hub.storage.className }}
        storageClassName: {{ . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.hub.storage.size }}}
{{- end }}
