image:
  repository: ""  # required: where you pushed the image built from the Dockerfile
  tag: ""  # the chart's appVersion if empty
  pullPolicy: IfNotPresent
  pullSecrets: []

# A Secret with the keys token, read-token and ingest-token, and optionally slack-webhook.
# If empty, the chart makes one with random tokens and keeps them across upgrades.
existingSecret: ""

agent:
  config: {}  # config.toml as a map, such as {metrics: {dcgm: true}}
  runtimeClassName: ""  # often nvidia, where that is not the default runtime
  # Privileged adds Xid details from /dev/kmsg, and the processes of MIG instances.
  privileged: false
  dataDir: /var/lib/gpuwatch  # on the node; it keeps alerts, trends and the spool across restarts
  kubeletDir: /var/lib/kubelet
  nodeSelector: {}  # such as {nvidia.com/gpu.present: "true"}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  priorityClassName: ""
  extraEnv: []
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}

hub:
  enabled: true  # false: agents only, for Prometheus to scrape
  config: {}
  externalUrl: ""  # as people reach the dashboard; links in messages use it
  service: {type: ClusterIP, port: 9481}
  storage: {size: 20Gi, className: ""}
  nodeSelector: {}
  tolerations: []
  extraEnv: []
  resources:
    requests: {cpu: 200m, memory: 256Mi}
    limits: {memory: 1Gi}

podMonitor:  # for the Prometheus operator
  enabled: false
  interval: 15s
  labels: {}
