{{- define "gpuwatch.name" -}}
{{ ternary .Release.Name (printf "%s-gpuwatch" .Release.Name) (contains "gpuwatch" .Release.Name) | trunc 45 | trimSuffix "-" }}
{{- end }}

{{- define "gpuwatch.secret" -}}
{{ .Values.existingSecret | default (include "gpuwatch.name" .) }}
{{- end }}

{{- define "gpuwatch.labels" -}}
app.kubernetes.io/name: gpuwatch
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* What the two containers have in common. */}}
{{- define "gpuwatch.container" -}}
image: "{{ required "set image.repository to where you pushed the image" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
startupProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 2
  failureThreshold: 300
livenessProbe:
  httpGet: {path: /healthz, port: http}
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}

{{/* Takes the root, a variable and the Secret's key. */}}
{{- define "gpuwatch.secretEnv" -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef:
      name: {{ include "gpuwatch.secret" (first .) }}
      key: {{ last . }}
      optional: {{ eq (last .) "slack-webhook" }}
{{- end }}

{{/* Takes a list or a map that may be empty or unset, and writes it as further entries. */}}
{{- define "gpuwatch.more" -}}
{{- with . }}{{ toYaml . }}{{ end }}
{{- end }}

{{- define "gpuwatch.externalUrl" -}}
{{- if .Values.hub.externalUrl }}
{{- .Values.hub.externalUrl }}
{{- else if (.Values.ingress).enabled }}
{{- with .Values.ingress }}http{{ if .tlsSecret }}s{{ end }}://{{ .host }}{{ .path | default "" | trimSuffix "/" }}{{ end }}
{{- end }}
{{- end }}
