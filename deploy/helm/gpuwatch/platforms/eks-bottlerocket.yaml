# EKS with Bottlerocket, whose runtime ignores NVIDIA_VISIBLE_DEVICES in a container without SYS_ADMIN.
agent:
  extraCapabilities: [SYS_ADMIN]
  # Put this label on the GPU node groups, unless GPU Feature Discovery does so already.
  nodeSelector: {nvidia.com/gpu.present: "true"}
