{{- if and .Values.hub.enabled (.Values.ingress).enabled }}
{{- $ingress := .Values.ingress }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "gpuwatch.name" . }}-hub
  labels: {{- include "gpuwatch.labels" . | nindent 4 }}
  annotations: {{ toJson ($ingress.annotations | default dict) }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - {hosts: [{{ quote $ingress.host }}], secretName: {{ quote . }}}
  {{- end }}
  rules:
    - host: {{ required "set ingress.host to the dashboard's host name" $ingress.host | quote }}
      http:
        paths:
          - path: {{ $ingress.path | default "/" | quote }}
            pathType: Prefix
            backend:
              service: {name: {{ include "gpuwatch.name" . }}-hub, port: {name: http}}
{{- end }}
