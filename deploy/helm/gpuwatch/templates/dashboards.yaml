{{- if (.Values.dashboards).enabled }}
{{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gpuwatch.name" $ }}-grafana-{{ base $path | trimSuffix ".json" }}
  namespace: {{ $.Values.dashboards.namespace | default $.Release.Namespace | quote }}
  labels: {{- include "gpuwatch.labels" $ | nindent 4 }}
    {{- $.Values.dashboards.labels | default (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
  annotations: {{ toJson ($.Values.dashboards.annotations | default dict) }}
data:
  gpuwatch-{{ base $path }}: {{ $.Files.Get $path | toJson }}
{{- end }}
{{- end }}
