# NVIDIA's GPU Operator 26.7 or later, with CDI (its default) or the classic runtime.
agent:
  runtimeClassName: nvidia
  # Before a driver upgrade or a MIG change, the Operator stops the pods that select this label and waits for them.
  nodeSelector: {nvidia.com/gpu.deploy.client: "true"}
