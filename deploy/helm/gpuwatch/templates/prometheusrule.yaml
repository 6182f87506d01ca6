{{- if (.Values.prometheusRule).enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "gpuwatch.name" . }}
  labels: {{- include "gpuwatch.labels" . | nindent 4 }}
    {{- with .Values.prometheusRule.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  groups:
    {{- range (.Files.Get "files/gpuwatch.rules.yml" | fromYaml).groups }}
    {{- if or (ne .name "gpuwatch-findings") $.Values.prometheusRule.findings }}
    - {{ toJson . }}
    {{- end }}
    {{- end }}
{{- end }}
