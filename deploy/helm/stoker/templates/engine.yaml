{{- range $name, $group := include "stoker.engines" . | fromYaml }}
{{- $stateful := eq .kind "StatefulSet" }}
{{- /* The store's files, and a tenth to spare. */}}
{{- $blocksGiB := div (add (mul .store.diskGiB 11) 9) 10 }}
---
# vLLM is a sidecar of its agent, because Kubernetes stops sidecars last: the agent
# withdraws the worker and waits for its requests, and only then does vLLM get SIGTERM.
apiVersion: apps/v1
kind: {{ .kind }}
metadata:
  name: {{ $name }}
spec:
  {{- if not (hasKey ($.Values.scaling | default dict) $name) }}
  replicas: {{ .replicas }}
  {{- else }}
  {{- /* A count that nobody owns falls to 1, so Helm keeps the present one until the HPA takes it over. */}}
  {{- $live := lookup "apps/v1" "Deployment" $.Release.Namespace $name }}
  {{- range dig "metadata" "managedFields" list $live }}
  {{- if and (eq .manager "helm") (eq .operation "Apply") (hasKey (dig "fieldsV1" "f:spec" dict .) "f:replicas") }}
  replicas: {{ $live.spec.replicas }}
  {{- end }}
  {{- end }}
  {{- end }}
  {{- if $stateful }}
  podManagementPolicy: Parallel
  serviceName: {{ $name }}
  {{- else }}
  # More than vLLM's startup probe allows.
  progressDeadlineSeconds: 2400
  strategy:
    rollingUpdate: {{ .surge | ternary "{maxSurge: 1, maxUnavailable: 0}" "{maxSurge: 0, maxUnavailable: 1}" }}
  {{- end }}
  selector:
    matchLabels: {app.kubernetes.io/name: {{ .label }}}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: {{ .label }}
        {{- /* A new label would restart the pods of deploy/kubernetes, which do not need it. */}}
        {{- if or (not $stateful) (include "stoker.watches" $) }}
        stoker/release: {{ $.Release.Name }}
        {{- end }}
        {{- with .role }}
        stoker/role: {{ . }}
        {{- end }}
      {{- with .podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      {{- include "stoker.pod" (list $ .) | nindent 6 }}
        fsGroupChangePolicy: OnRootMismatch
      # The agent's --shutdown-grace, and time for the sidecars to stop.
      terminationGracePeriodSeconds: {{ add .shutdownSeconds 60 }}
      initContainers:
        {{- if .store.enabled }}
        {{- include "stoker.store" (list $ .) | nindent 8 }}
        {{- end }}
        {{- include "stoker.vllm" (list $ .) | nindent 8 }}
      containers:
        {{- include "stoker.agent" (list $ .) | nindent 8 }}
      volumes:
        {{- if .store.enabled }}
        - name: socket
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
        {{- if not $stateful }}
        - name: blocks
          emptyDir: {sizeLimit: {{ $blocksGiB }}Gi}
        {{- end }}
        {{- end }}
        {{- if .store.share }}
        - name: peer-secret
          secret:
            secretName: {{ include "stoker.secret" $ }}
            defaultMode: 0440
            items: [{key: peer-secret, path: peer-secret}]
        {{- end }}
        # For vLLM's own processes.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
        {{- if .dataClaim }}
        - name: data
          persistentVolumeClaim: {claimName: {{ quote .dataClaim }}}
        {{- else if not $stateful }}
        - name: data
          emptyDir: {sizeLimit: {{ int .dataGiB }}Gi}
        {{- end }}
  {{- if and $stateful (or (not .dataClaim) .store.enabled) }}
  volumeClaimTemplates:
    {{- if not .dataClaim }}
    # The model's weights and vLLM's compiled kernels.
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: {{ int .dataGiB }}Gi}
    {{- end }}
    {{- if .store.enabled }}
    - metadata:
        name: blocks
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: {{ $blocksGiB }}Gi}
    {{- end }}
  {{- end }}
{{- if $stateful }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: {{ .label }}}
  ports:
    - {name: http, port: 8000}
{{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: {{ .label }}}
{{- end }}
