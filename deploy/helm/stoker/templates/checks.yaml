{{- /* Values that cannot work together. values.schema.json checks each by itself, but cannot say why. */}}
{{- $v := .Values }}
{{- $scaling := $v.scaling | default dict }}
{{- $engines := include "stoker.engines" . | fromYaml }}
{{- if not $v.image }}
  {{- fail "set image: none is published, so build the repository's Dockerfile and push it to your registry" }}
{{- end }}
{{- if ne 1 (len (compact (list $v.pods.selector $v.pods.inferencePool $v.engines))) }}
  {{- fail "set exactly one of pods.selector, pods.inferencePool and engines" }}
{{- end }}
{{- if and $v.pods.port (not $v.pods.selector) }}
  {{- fail "pods.port needs pods.selector: a pool names its own ports, and the chart's engines use 8000" }}
{{- end }}
{{- if and $v.picker.plaintext (not $v.picker.enabled) }}
  {{- fail "picker.plaintext needs picker.enabled" }}
{{- end }}
{{- if and $v.picker.enabled $v.pods.selector }}
  {{- if not (regexMatch `^[\w./-]+=[\w.-]+(,[\w./-]+=[\w.-]+)*$` $v.pods.selector) }}
    {{- fail "with the picker, pods.selector must be KEY=VALUE pairs separated by commas, which is all that an InferencePool takes" }}
  {{- end }}
  {{- if not $v.pods.port }}
    {{- fail "with the picker, set pods.port: an InferencePool must name it" }}
  {{- end }}
{{- end }}

{{- $keys := list "admin-token" "bus-token" "tenant-secret" }}
{{- if $v.router.apiKeys }}{{ $keys = append $keys "api-keys" }}{{ end }}

{{- range $name, $group := $engines }}
  {{- if or (not (regexMatch "^[a-z]([a-z0-9-]*[a-z0-9])?$" $name)) (gt (len .label) 63) }}
    {{- fail (printf "engines.%s: a name has small letters, digits and dashes, and at most 62 of them with the release's" $name) }}
  {{- end }}
  {{- if has $name (list "bus" $.Release.Name (print $.Release.Name "-bus") (print $.Release.Name "-admin")) }}
    {{- fail (printf "engines.%s: the routers or the bus use that name" $name) }}
  {{- end }}
  {{- if not .model }}
    {{- fail (printf "set engines.%s.model" $name) }}
  {{- end }}
  {{- if and .store.enabled (hasPrefix "vllm/vllm-openai:" .image) }}
    {{- fail (printf "engines.%s has a store, and %s lacks the connector: set its image to one built from deploy/kubernetes/store/Dockerfile" $name .image) }}
  {{- end }}
  {{- if and .store.share (not .store.enabled) }}
    {{- fail (printf "engines.%s.store.share needs store.enabled" $name) }}
  {{- end }}
  {{- if .store.share }}{{ $keys = append $keys "peer-secret" }}{{ end }}
  {{- if and .role $v.picker.enabled }}
    {{- fail (printf "engines.%s has a role, but a picker cannot split a request: send the gateway's traffic to the routers, without the picker" $name) }}
  {{- end }}
  {{- range .args }}
    {{- $flag := regexFind "^--(port|kv-events-config|kv-transfer-config)\\b" . }}
    {{- if and $flag (or (ne $flag "--kv-transfer-config") $group.role $group.store.enabled) }}
      {{- fail (printf "engines.%s.args has %s, which the chart sets" $name $flag) }}
    {{- end }}
    {{- if and (hasPrefix "--served-model-name" .) (hasKey $scaling $name) (not (dig $name "model" "" $scaling)) }}
      {{- fail (printf "engines.%s has --served-model-name, so give that name as scaling.%s.model" $name $name) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- $signals := dict }}
{{- range $name, $_ := $scaling }}
  {{- $group := get $engines $name | default dict }}
  {{- if and $engines (not $group) }}
    {{- fail (printf "scaling.%s names no group of engines" $name) }}
  {{- end }}
  {{- if gt (int .min) (int .max) }}
    {{- fail (printf "scaling.%s.min is above its max" $name) }}
  {{- end }}
  {{- if and (not .min) (not $v.router.wakeTimeout) }}
    {{- fail (printf "scaling.%s.min is 0, so set router.wakeTimeout: without it nothing would wake the model" $name) }}
  {{- end }}
  {{- if and (not .min) (not (or .model $group.model)) }}
    {{- fail (printf "scaling.%s.min is 0, so set its model: a new router could not learn the name from a pod" $name) }}
  {{- end }}
  {{- if eq (get $group "kind") "StatefulSet" }}
    {{- fail (printf "engines.%s must be a Deployment to be scaled: a StatefulSet removes its last pod, and not the one that Stoker has emptied" $name) }}
  {{- end }}
  {{- $signal := include "stoker.signal" (list . $group) }}
  {{- if hasKey $signals $signal }}
    {{- fail (printf "scaling.%s and scaling.%s have the same model and role, so each would get all the pods that are wanted" (get $signals $signal) $name) }}
  {{- end }}
  {{- $_ := set $signals $signal $name }}
{{- end }}

{{- /* Without a cluster, as in helm template, lookup finds nothing. A parent chart may make the Secret itself. */}}
{{- if and .Chart.IsRoot (lookup "v1" "ServiceAccount" .Release.Namespace "default") }}
  {{- $name := include "stoker.secret" . }}
  {{- $secret := lookup "v1" "Secret" .Release.Namespace $name }}
  {{- range $keys }}
    {{- if not (dig "data" . "" $secret) }}
      {{- fail (printf "the namespace %s needs a Secret named %s with the key %s" $.Release.Namespace $name .) }}
    {{- end }}
  {{- end }}
{{- end }}
