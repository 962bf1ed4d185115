{{- if .Values.networkPolicy.enabled }}
{{- $monitoring := include "stoker.fromNamespace" .Values.networkPolicy.monitoringNamespace }}
{{- $engines := include "stoker.engineLabels" . }}
{{- range $name, $group := include "stoker.engines" . | fromYaml }}
---
# An engine asks for no key, and its event sockets carry prompts' tokens.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: {{ .label }}}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: {{ $.Release.Name }}}
        {{- if $.Values.picker.enabled }}
        {{- include "stoker.fromNamespace" ($.Values.gateway.namespace | default $.Release.Namespace) | nindent 8 }}
        {{- end }}
      ports: [{port: 8000}]
    # The metrics of the agent, the store and vLLM.
    - from:
        {{- $monitoring | nindent 8 }}
      ports: [{port: 8090}, {port: 8082}, {port: 8000}]
    {{- if or .role .store.share }}
    - from:
        - podSelector:
            matchExpressions:
              - {key: app.kubernetes.io/name, operator: In, values: [{{ $engines }}]}
      {{- if .role }}
      # NIXL chooses its own ports, so all are open between engines.
      {{- else }}
      ports: [{port: 8083}]
      {{- end }}
    {{- end }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-bus
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: {{ .Release.Name }}-bus}
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: app.kubernetes.io/name, operator: In, values: [{{ list .Release.Name $engines | compact | join ", " }}]}
      ports: [{port: 4222}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: {{ .Release.Name }}}
  ingress:
    - ports: [{port: 8080}{{ if .Values.picker.enabled }}, {port: 9002}{{ end }}]
    - from:
        {{- $monitoring | nindent 8 }}
        {{- if .Values.scaling }}
        {{- include "stoker.fromNamespace" .Values.networkPolicy.kedaNamespace | nindent 8 }}
        {{- end }}
      ports: [{port: 8081}]
{{- end }}
