{{- define "stoker.secret" -}}
{{ .Values.secretName | default .Release.Name }}
{{- end }}

{{/* The groups of engines, with their defaults filled in. Read it with fromYaml. */}}
{{- define "stoker.engines" -}}
{{- $groups := dict }}
{{- range $name, $own := .Values.engines }}
{{- $group := deepCopy $.Values.engineDefaults }}
{{- range $key, $value := $own }}
{{- if has $key (list "env" "store") }}
{{- range $k, $v := $value }}{{ $_ := set (get $group $key) $k $v }}{{ end }}
{{- else }}
{{- $_ := set $group $key $value }}
{{- end }}
{{- end }}
{{- $_ := set $group "label" (printf "%s-%s" $.Release.Name $name) }}
{{- $_ := set $groups $name $group }}
{{- end }}
{{- toYaml $groups }}
{{- end }}

{{/* The labels of those groups, separated by commas. */}}
{{- define "stoker.engineLabels" -}}
{{- $labels := list }}
{{- range include "stoker.engines" . | fromYaml }}{{ $labels = append $labels .label }}{{ end }}
{{- join ", " $labels }}
{{- end }}

{{/* The InferencePool that routers follow, if any. */}}
{{- define "stoker.pool" -}}
{{ .Values.pods.inferencePool | default (ternary .Release.Name "" .Values.picker.enabled) }}
{{- end }}

{{/* The selector of the pods that routers watch, if any. Agents announce their engines, so
those pods are watched only for scaling, or to be in a pool. */}}
{{- define "stoker.selector" -}}
{{- if not .Values.engines }}{{ .Values.pods.selector }}
{{- else if or .Values.scaling .Values.picker.enabled .Values.router.deletionCost }}stoker/release={{ .Release.Name }}
{{- end }}
{{- end }}

{{- define "stoker.watches" -}}
{{ include "stoker.pool" . }}{{ include "stoker.selector" . }}
{{- end }}

{{/* What every pod has. It takes the root, and the values that place the pod. */}}
{{- define "stoker.pod" -}}
{{- $own := index . 1 -}}
# A Service named stoker or vllm would otherwise set STOKER_* or VLLM_* variables.
enableServiceLinks: false
{{- with (first .).Values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with $own.nodeSelector }}
nodeSelector: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $own.tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "stoker.confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* A variable from the Secret. It takes the root, the variable, the key, and perhaps "optional". */}}
{{- define "stoker.secretEnv" -}}
- name: {{ index . 1 }}
  valueFrom: {secretKeyRef: {name: {{ include "stoker.secret" (first .) }}, key: {{ index . 2 }}{{ if has "optional" (rest .) }}, optional: true{{ end }}}}
{{- end }}

{{- define "stoker.busEnv" -}}
{{ include "stoker.secretEnv" (list . "BUS_TOKEN" "bus-token") }}
- name: STOKER_BUS
  value: nats://$(BUS_TOKEN)@{{ .Release.Name }}-bus:4222
{{- end }}

{{- define "stoker.env" -}}
{{- range $name, $value := . }}
- name: {{ $name }}
  {{- if kindIs "map" $value }}
  valueFrom: {{ toJson $value }}
  {{- else }}
  value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "stoker.duration" -}}
{{ if mod . 60 }}{{ int . }}s{{ else }}{{ div . 60 }}m{{ end }}
{{- end }}

{{/* A peer of a network policy: every pod of one namespace. */}}
{{- define "stoker.fromNamespace" -}}
- namespaceSelector:
    matchLabels: {kubernetes.io/metadata.name: {{ quote . }}}
{{- end }}

{{/* The path of a Deployment's scaling signal. It takes the entry of scaling, and its group of engines. */}}
{{- define "stoker.signal" -}}
{{- $query := list }}
{{- with (first .).model | default (last .).model }}{{ $query = append $query (print "model=" (urlquery .)) }}{{ end }}
{{- with (first .).role | default (last .).role }}{{ $query = append $query (print "role=" .) }}{{ end -}}
/scale/keda{{ with $query }}?{{ join "&" . }}{{ end }}
{{- end }}
