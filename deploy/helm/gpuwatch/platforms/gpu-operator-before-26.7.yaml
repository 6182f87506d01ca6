# NVIDIA's GPU Operator before 26.7, with the classic runtime or with CDI.
agent:
  runtimeClassName: nvidia
  # These releases have no label for other vendors' pods, so the agent stops and starts along with dcgm-exporter.
  nodeSelector: {nvidia.com/gpu.deploy.dcgm-exporter: "true"}
