{{/* The containers of an engine's pod. Each takes the root and the group. */}}

{{- define "stoker.vllm" -}}
{{- $root := first . }}{{ with last . -}}
- name: vllm
  restartPolicy: Always
  image: {{ quote .image }}
  command: [vllm, serve]
  args:
    - $(MODEL)
    - --port=8000
    - --enable-prompt-tokens-details
    - '--kv-events-config={"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}'
    {{- if or .role .store.enabled }}
    - '--kv-transfer-config={{ include "stoker.connectors" . }}'
    {{- end }}
    {{- range .args }}
    - {{ quote . }}
    {{- end }}
  env:
    - {name: MODEL, value: {{ quote .model }}}
    {{- include "stoker.secretEnv" (list $root "HF_TOKEN" "hf-token" "optional") | nindent 4 }}
    # The image has no entry for this user.
    - {name: HOME, value: /home/vllm}
    - {name: USER, value: vllm}
    {{- if .role }}
    - name: VLLM_NIXL_SIDE_CHANNEL_HOST
      valueFrom: {fieldRef: {fieldPath: status.podIP}}
    {{- end }}
    {{- with .env }}
    {{- include "stoker.env" . | trim | nindent 4 }}
    {{- end }}
  ports:
    - {name: http, containerPort: 8000}
  startupProbe:
    httpGet: {path: /health, port: 8000}
    periodSeconds: 5
    failureThreshold: 360
  livenessProbe:
    httpGet: {path: /health, port: 8000}
    timeoutSeconds: 10
    failureThreshold: 6
  resources: {{- toYaml .resources | nindent 4 }}
  securityContext:
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL]}
  volumeMounts:
    {{- if .store.enabled }}
    - {name: socket, mountPath: /run/stoker}
    {{- end }}
    - {name: data, mountPath: /home/vllm}
    - {name: shm, mountPath: /dev/shm}
{{- end }}
{{- end }}

{{/* vLLM's --kv-transfer-config, for a group with a role, a store or both. */}}
{{- define "stoker.connectors" -}}
{{- $all := list }}
{{- with .role }}
{{- $all = append $all (dict "kv_connector" "NixlConnector" "kv_role" (get (dict "prefill" "kv_producer" "decode" "kv_consumer" "both" "kv_both") .)) }}
{{- end }}
{{- if .store.enabled }}
{{- $all = append $all (dict "kv_connector" "StokerConnector" "kv_connector_module_path" "stoker_vllm.connector" "kv_role" "kv_both"
  "kv_connector_extra_config" (dict "socket" "/run/stoker/store.sock" "url" "http://127.0.0.1:8000")) }}
{{- end }}
{{- $config := first $all }}
{{- if rest $all }}
{{- $config = dict "kv_connector" "MultiConnector" "kv_role" "kv_both" "kv_connector_extra_config" (dict "connectors" $all) }}
{{- end }}
{{- if .store.enabled }}{{ $_ := set $config "kv_load_failure_policy" "recompute" }}{{ end }}
{{- toJson $config }}
{{- end }}

{{- define "stoker.agent" -}}
{{- $root := first . }}{{ with last . -}}
- name: agent
  image: {{ quote $root.Values.image }}
  args: [agent, "--listen=:8090", --shutdown-grace={{ include "stoker.duration" .shutdownSeconds }}, --log-format=json]
  env:
    - name: POD_NAME
      valueFrom: {fieldRef: {fieldPath: metadata.name}}
    - name: POD_IP
      valueFrom: {fieldRef: {fieldPath: status.podIP}}
    {{- include "stoker.busEnv" $root | nindent 4 }}
    - name: STOKER_WORKER
      value: http://127.0.0.1:8000,id=$(POD_NAME),advertise=http://$(POD_IP):8000
        {{- with .role }},role={{ . }}{{ end }}
        {{- if .store.enabled }},store=/run/stoker/store.sock{{ end }}
    # The agent hands routers the tokenizer that vLLM has downloaded.
    - {name: HOME, value: /home/vllm}
    - {name: HF_HUB_OFFLINE, value: "1"}
  ports:
    - {name: agent, containerPort: 8090}
  readinessProbe:
    httpGet: {path: /health, port: agent}
    periodSeconds: 2
  # /health also fails with the engine or the bus, which restarting the agent would not mend.
  livenessProbe:
    httpGet: {path: /live, port: agent}
    timeoutSeconds: 5
  resources:
    requests: {cpu: 100m, memory: 64Mi}
    limits: {memory: 1Gi}
  {{- include "stoker.confined" . | nindent 2 }}
  volumeMounts:
    {{- if .store.enabled }}
    - {name: socket, mountPath: /run/stoker}
    {{- end }}
    - {name: data, mountPath: /home/vllm, readOnly: true}
{{- end }}
{{- end }}

{{- define "stoker.store" -}}
{{- $root := first . }}{{ with (last .).store -}}
# First to start, and so last to stop.
- name: store
  restartPolicy: Always
  image: {{ quote $root.Values.image }}
  args:
    - store
    - --socket=/run/stoker/store.sock
    - --host-size={{ int .hostGiB }}GiB
    - --disk-dir=/var/lib/stoker/blocks
    - --disk-size={{ int .diskGiB }}GiB
    - --admin=:8082
    - --admin-open-metrics
    - --log-format=json
    {{- if .share }}
    - --peer-listen=:8083
    - --peer-secret-file=/etc/stoker/peer-secret
    {{- end }}
  env:
    {{- include "stoker.secretEnv" (list $root "STOKER_ADMIN_TOKEN" "admin-token") | nindent 4 }}
    {{- if .share }}
    {{- include "stoker.busEnv" $root | nindent 4 }}
    {{- end }}
  ports:
    - {name: store, containerPort: 8082}
  startupProbe:
    httpGet: {path: /live, port: 8082}
    periodSeconds: 1
    failureThreshold: 300
  livenessProbe:
    httpGet: {path: /live, port: 8082}
    timeoutSeconds: 5
  # The host tier is a memory file that the store hands over its socket, so it needs no /dev/shm.
  # A page is charged to the container that first touches it, which may be either: both limits
  # leave room for --host-size, and vLLM's request reserves it.
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: {{ add .hostGiB 2 }}Gi}
  {{- include "stoker.confined" . | nindent 2 }}
  volumeMounts:
    - {name: socket, mountPath: /run/stoker}
    - {name: blocks, mountPath: /var/lib/stoker}
    {{- if .share }}
    - {name: peer-secret, mountPath: /etc/stoker, readOnly: true}
    {{- end }}
{{- end }}
{{- end }}
