{{- with .Values.router.rules -}}
{{- /* The pods have no checksum of it. A router that reloads keeps conversations with their models, and one that restarts cannot. */ -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $.Release.Name }}-rules
data:
  {{- /* A router takes a file with no last line break for half-written. */}}
  rules.yaml: {{ print (trimSuffix "\n" .) "\n" | toJson }}
{{- end }}
