{{- if .Values.monitors.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson .Values.monitors.labels }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: {{ .Release.Name }}}
  podMetricsEndpoints:
    - port: admin
{{- range $name, $group := include "stoker.engines" . | fromYaml }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  labels: {{ toJson $.Values.monitors.labels }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: {{ .label }}}
  podMetricsEndpoints:
    - port: http
    - port: agent
    {{- if .store.enabled }}
    - port: store
    {{- end }}
{{- end }}
{{- end }}
