# The files in platforms/ set what the agent needs to reach the driver on each platform.

image:
  repository: ""  # required: where you pushed the image built from the Dockerfile
  tag: ""  # the chart's appVersion if empty
  pullPolicy: IfNotPresent
  pullSecrets: []

# A Secret with the keys token, read-token and ingest-token, and optionally slack-webhook.
# If empty, the chart makes one with random tokens and keeps them across upgrades.
existingSecret: ""

# Lets the agent list pods and ResourceSlices, and get nodes. Without it, a pod has no workload, and its owner is its
# namespace.
rbac:
  create: true

agent:
  config: {}  # config.toml as a map, such as {kubernetes: {owner_keys: [example.org/owner], labels: [team]}}
  runtimeClassName: ""  # often nvidia, where that is not the default runtime
  # Privileged adds Xid details from /dev/kmsg, and the processes of MIG instances.
  privileged: false
  extraCapabilities: []
  # Unconfined, RuntimeDefault, or empty to set none. The runtime's default profile hides the variables and libraries
  # of the processes that run outside containers.
  appArmorProfile: Unconfined
  driverDir: ""  # a folder on the node with the driver's lib64, where no runtime injects it
  dataDir: /var/lib/gpuwatch  # on the node; it keeps alerts, trends and the spool across restarts
  kubeletDir: /var/lib/kubelet
  nodeSelector: {}  # such as {nvidia.com/gpu.present: "true"}
  nodeMatchExpressions: []  # further node affinity, such as {key: example.org/gpu, operator: Exists}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  priorityClassName: ""
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  initContainers: []
  sidecars: []
  podAnnotations: {}
  podLabels: {}
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}

hub:
  enabled: true  # false: agents only, for Prometheus to scrape
  config: {}
  externalUrl: ""  # as people reach the dashboard; links in messages use it. If empty, the Ingress's
  service:
    type: ClusterIP
    port: 9481
    ipFamilyPolicy: ""  # PreferDualStack gives it an address of each family
    annotations: {}
  storage: {size: 20Gi, className: ""}
  nodeSelector: {}
  tolerations: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  initContainers: []
  sidecars: []
  podAnnotations: {}
  podLabels: {}
  resources:
    requests: {cpu: 200m, memory: 256Mi}
    limits: {memory: 1Gi}

ingress:  # for the hub
  enabled: false
  className: ""
  host: ""
  path: /
  tlsSecret: ""  # the Secret with the host's certificate
  annotations: {}

# Runs node-problem-detector beside each agent, which sets the node's condition GPUUnhealthy while it should be drained.
# This lets the agents' service account patch the status of nodes.
nodeProblemDetector:
  enabled: false
  image: ""  # if empty, registry.k8s.io/node-problem-detector/node-problem-detector:v0.8.19

podMonitor:  # for the Prometheus operator
  enabled: false
  interval: 15s
  labels: {}

prometheusRule:  # for the Prometheus operator
  enabled: false
  findings: false  # also alert on gpuwatch's findings, for a site where gpuwatch itself sends none
  labels: {}

dashboards:  # as ConfigMaps, for Grafana's sidecar
  enabled: false
  namespace: ""  # the release's if empty
  labels: {}  # if empty, grafana_dashboard: "1"
  annotations: {}
