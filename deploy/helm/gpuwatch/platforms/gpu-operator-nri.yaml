# NVIDIA's GPU Operator with cdi.nriPluginEnabled, where there is no nvidia runtime class. Install into the Operator's
# namespace, or add ours to NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES in the Operator's toolkit.env.
agent:
  podAnnotations: {nvidia.cdi.k8s.io/container.agent: management.nvidia.com/gpu=all}
  nodeSelector: {nvidia.com/gpu.deploy.client: "true"}
