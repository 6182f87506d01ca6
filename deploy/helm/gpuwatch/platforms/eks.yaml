# EKS with the accelerated Amazon Linux image, whose default runtime is NVIDIA's.
agent:
  # Put this label on the GPU node groups, unless GPU Feature Discovery does so already.
  nodeSelector: {nvidia.com/gpu.present: "true"}
