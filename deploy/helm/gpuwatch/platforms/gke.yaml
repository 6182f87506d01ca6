# GKE Standard with Google's driver. Its device plugin gives libraries and devices only to pods that request a GPU.
agent:
  privileged: true
  driverDir: /home/kubernetes/bin/nvidia
  nodeMatchExpressions:
    - {key: cloud.google.com/gke-accelerator, operator: Exists}
