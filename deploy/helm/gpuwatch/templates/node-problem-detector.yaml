{{- if (.Values.nodeProblemDetector).enabled }}
{{- if not (.Values.rbac).create }}{{ fail "nodeProblemDetector.enabled needs rbac.create" }}{{ end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gpuwatch.name" . }}-node-problem
  labels: {{- include "gpuwatch.labels" . | nindent 4 }}
data:
  check: {{ .Files.Get "files/node-problem-check" | quote }}
  monitor.json: |
    {
      "plugin": "custom",
      "source": "gpuwatch",
      "pluginConfig": {
        "invoke_interval": "15s",
        "timeout": "10s",
        "max_output_length": 400,
        "enable_message_change_based_condition_update": true
      },
      "conditions": [{"type": "GPUUnhealthy", "reason": "NoGPUFault", "message": "gpuwatch finds no reason to drain"}],
      "rules": [
        {
          "type": "permanent",
          "condition": "GPUUnhealthy",
          "reason": "GPUFault",
          "path": "/etc/gpuwatch-node-problem/check",
          "args": ["9480"]
        }
      ]
    }
{{- end }}
