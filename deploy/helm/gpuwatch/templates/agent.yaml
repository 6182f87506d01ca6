{{- /* `helm upgrade --reuse-values` leaves the values that came after 0.1.0 unset, so none of them may be required. */ -}}
{{- $appArmor := dig "appArmorProfile" "Unconfined" .Values.agent }}
{{- $hasAppArmorField := semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "gpuwatch.name" . }}-agent
  labels: {{- include "gpuwatch.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "gpuwatch.labels" . | nindent 6 }}
      app.kubernetes.io/component: agent
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels: {{- include "gpuwatch.labels" . | nindent 8 }}
        app.kubernetes.io/component: agent
        {{- include "gpuwatch.more" .Values.agent.podLabels | nindent 8 }}
      annotations:
        checksum/config: {{ toToml .Values.agent.config | sha256sum }}
        kubectl.kubernetes.io/default-container: agent
        {{- if and $appArmor (not $hasAppArmorField) }}
        container.apparmor.security.beta.kubernetes.io/agent: {{ get (dict "Unconfined" "unconfined" "RuntimeDefault" "runtime/default") $appArmor }}
        {{- end }}
        {{- include "gpuwatch.more" .Values.agent.podAnnotations | nindent 8 }}
    spec:
      hostPID: true  # the driver hides the processes outside the caller's PID namespace
      {{- if (.Values.rbac).create }}
      serviceAccountName: {{ include "gpuwatch.name" . }}-agent
      {{- else }}
      automountServiceAccountToken: false
      {{- end }}
      enableServiceLinks: false
      {{- with .Values.agent.runtimeClassName }}
      runtimeClassName: {{ . }}
      {{- end }}
      {{- with .Values.agent.priorityClassName }}
      priorityClassName: {{ . }}
      {{- end }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.agent.nodeSelector }}
      tolerations: {{ toJson .Values.agent.tolerations }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              # The agent holds the driver open, and the GPU Operator evicts no DaemonSet. It pauses its own through
              # these labels, and the DaemonSet controller then removes our pod too.
              - matchExpressions:
                  {{- range list "client" "device-plugin" "operator-validator" }}
                  - key: nvidia.com/gpu.deploy.{{ . }}
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change]
                  {{- end }}
                  {{- include "gpuwatch.more" .Values.agent.nodeMatchExpressions | nindent 18 }}
      initContainers: {{ toJson (.Values.agent.initContainers | default list) }}
      containers:
        # No readiness probe: a node with a broken driver must neither block a rollout nor drop out of scrapes.
        - name: agent
          {{- include "gpuwatch.container" . | nindent 10 }}
          args: [agent, --listen, "[::]:9480", --config, /etc/gpuwatch/agent.toml]
          ports:
            - {name: http, containerPort: 9480}
          env:
            - name: GPUWATCH_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: GPUWATCH_AGENT_ADVERTISE, value: "$(POD_IP):9480"}
            {{- if (.Values.rbac).create }}
            - {name: GPUWATCH_KUBERNETES_API_SERVER, value: in-cluster}
            {{- end }}
            {{- if .Values.agent.driverDir }}
            - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}
            {{- end }}
            # This shows it every GPU without taking one from the scheduler.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            {{- if .Values.agent.privileged }}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
            {{- end }}
            {{- include "gpuwatch.secretEnv" (list . "GPUWATCH_READ_TOKEN" "read-token") | nindent 12 }}
            {{- if .Values.hub.enabled }}
            - name: GPUWATCH_HUB
              value: http://{{ include "gpuwatch.name" . }}-hub:{{ .Values.hub.service.port }}
            {{- include "gpuwatch.secretEnv" (list . "GPUWATCH_INGEST_TOKEN" "ingest-token") | nindent 12 }}
            {{- else }}
            {{- include "gpuwatch.secretEnv" (list . "GPUWATCH_SLACK_WEBHOOK" "slack-webhook") | nindent 12 }}
            {{- end }}
            {{- include "gpuwatch.more" .Values.agent.extraEnv | nindent 12 }}
          resources: {{ toJson .Values.agent.resources }}
          securityContext:
            runAsUser: 0
            runAsGroup: 0
            readOnlyRootFilesystem: true
            {{- if .Values.agent.privileged }}
            privileged: true
            {{- else }}
            {{- $capabilities := concat (list "DAC_READ_SEARCH" "SYS_PTRACE") (.Values.agent.extraCapabilities | default list) }}
            # Kubernetes documents that SYS_ADMIN always allows escalation.
            allowPrivilegeEscalation: {{ has "SYS_ADMIN" $capabilities }}
            capabilities: {drop: [ALL], add: {{ toJson $capabilities }}}
            {{- end }}
            {{- if and $appArmor $hasAppArmorField }}
            appArmorProfile: {type: {{ $appArmor }}}
            {{- end }}
          volumeMounts:
            - {name: config, mountPath: /etc/gpuwatch, readOnly: true}
            - {name: data, mountPath: /var/lib/gpuwatch}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins, readOnly: true}
            - {name: pod-logs, mountPath: /var/log/pods, readOnly: true}
            - {name: container-logs, mountPath: /var/log/containers, readOnly: true}
            - {name: scratch, mountPath: /tmp}
            {{- if .Values.agent.driverDir }}
            - {name: driver, mountPath: /usr/local/nvidia, readOnly: true}
            {{- end }}
            {{- include "gpuwatch.more" .Values.agent.extraVolumeMounts | nindent 12 }}
        {{- if (.Values.nodeProblemDetector).enabled }}
        - name: node-problem-detector
          image: {{ .Values.nodeProblemDetector.image | default "registry.k8s.io/node-problem-detector/node-problem-detector:v0.8.19" }}
          command:
            - /node-problem-detector
            - --config.custom-plugin-monitor=/etc/gpuwatch-node-problem/monitor.json
            - --port=0
            - --prometheus-port=0
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- include "gpuwatch.secretEnv" (list . "GPUWATCH_READ_TOKEN" "read-token") | nindent 12 }}
          resources: {requests: {cpu: 10m, memory: 32Mi}, limits: {memory: 128Mi}}
          securityContext:
            runAsUser: 65534
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: node-problem, mountPath: /etc/gpuwatch-node-problem, readOnly: true}
        {{- end }}
        {{- include "gpuwatch.more" .Values.agent.sidecars | nindent 8 }}
      volumes:
        - name: config
          configMap: {name: {{ include "gpuwatch.name" . }}}
        - name: data
          hostPath: {path: {{ .Values.agent.dataDir | quote }}, type: DirectoryOrCreate}
        - name: pod-resources
          hostPath: {path: "{{ .Values.agent.kubeletDir }}/pod-resources"}
        - name: device-plugins
          hostPath: {path: "{{ .Values.agent.kubeletDir }}/device-plugins"}
        - name: pod-logs
          hostPath: {path: /var/log/pods}
        - name: container-logs
          hostPath: {path: /var/log/containers}
        - name: scratch  # `gpuwatch doctor` needs a temporary folder
          emptyDir: {}
        {{- with .Values.agent.driverDir }}
        - name: driver
          hostPath: {path: {{ quote . }}}
        {{- end }}
        {{- if (.Values.nodeProblemDetector).enabled }}
        - name: node-problem
          configMap: {name: {{ include "gpuwatch.name" . }}-node-problem, defaultMode: 0555}
        {{- end }}
        {{- include "gpuwatch.more" .Values.agent.extraVolumes | nindent 8 }}
