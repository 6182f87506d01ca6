apiVersion: v2
name: gpuwatch
description: A GPU cluster monitor that says what is wrong, whose it is and what to do
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.25.0-0"
