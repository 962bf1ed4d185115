{{- if and .Values.picker.enabled (not .Values.pods.inferencePool) }}
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: {{ .Release.Name }}
spec:
  selector:
    matchLabels:
      {{- range include "stoker.selector" . | splitList "," }}
      {{ splitList "=" . | first | quote }}: {{ splitList "=" . | last | quote }}
      {{- end }}
  targetPorts: [{number: {{ .Values.pods.port | default 8000 }}}]
  endpointPickerRef:
    name: {{ .Release.Name }}
    port: {number: 9002}
    # Failing open would obey a destination that a client names.
    failureMode: FailClose
{{- end }}
{{- with .Values.gateway.name }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ $.Release.Name }}
spec:
  parentRefs:
    - name: {{ quote . }}
      namespace: {{ $.Values.gateway.namespace | default $.Release.Namespace | quote }}
  rules:
    - backendRefs:
        {{- with $.Values.picker.enabled | ternary (include "stoker.pool" $) "" }}
        - {group: inference.networking.k8s.io, kind: InferencePool, name: {{ quote . }}}
      # A picker passes any path on, and engines have others that control them.
      matches: [{path: {type: PathPrefix, value: /v1}}]
        {{- else }}
        - {name: {{ $.Release.Name }}, port: 8080}
        {{- end }}
      # A reply may stream for many minutes.
      timeouts: {request: 0s}
{{- end }}
