{{- $name := .Release.Name }}
{{- $router := .Values.router -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
spec:
  replicas: {{ $router.replicas }}
  # A router is ready only once an engine is.
  progressDeadlineSeconds: 2400
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: {{ $name }}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: {{ $name }}}
      {{- with $router.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- if include "stoker.watches" . }}
      serviceAccountName: {{ $name }}
      {{- else }}
      automountServiceAccountToken: false
      {{- end }}
      {{- include "stoker.pod" (list . $router) | nindent 6 }}
      # More than --shutdown-grace.
      terminationGracePeriodSeconds: {{ add $router.shutdownSeconds 15 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: {{ $name }}}
      containers:
        - name: router
          image: {{ quote .Values.image }}
          args:
            - serve
            - --listen=:8080
            - --admin=:8081
            {{- if $router.apiKeys }}
            - --api-key-file=/etc/stoker/api-keys
            {{- end }}
            {{- if $router.rules }}
            - --rules=/etc/stoker-rules/rules.yaml
            {{- end }}
            - --tenant-secret-file=/etc/stoker/tenant-secret
            - --admin-open-metrics
            - --max-body-memory=1GiB
            - --shutdown-delay=5s
            - --shutdown-grace={{ include "stoker.duration" $router.shutdownSeconds }}
            - --log-format=json
            {{- if include "stoker.pool" . }}
            - {{ print "--inference-pool=" (include "stoker.pool" .) | quote }}
            {{- else if include "stoker.selector" . }}
            - {{ print "--kube-selector=" (include "stoker.selector" .) | quote }}
            {{- with .Values.pods.port }}
            - --kube-port={{ . }}
            {{- end }}
            {{- end }}
            {{- if $router.deletionCost }}
            - --kube-deletion-cost
            {{- end }}
            {{- with $router.wakeTimeout }}
            - --wake-timeout={{ . }}
            {{- end }}
            {{- if .Values.picker.enabled }}
            - --picker=:9002
            {{- end }}
            {{- if .Values.picker.plaintext }}
            - --picker-plaintext
            {{- end }}
            {{- range $router.args }}
            - {{ quote . }}
            {{- end }}
          env:
            # A variable, so that stoker ctl finds it under kubectl exec.
            {{- include "stoker.secretEnv" (list . "STOKER_ADMIN_TOKEN" "admin-token") | nindent 12 }}
            {{- include "stoker.busEnv" . | nindent 12 }}
            {{- include "stoker.secretEnv" (list . "HF_TOKEN" "hf-token" "optional") | nindent 12 }}
            {{- if not .Values.engines }}
            {{- include "stoker.secretEnv" (list . "STOKER_ENGINE_API_KEY" "engine-api-key" "optional") | nindent 12 }}
            {{- end }}
            {{- with $router.env }}
            {{- include "stoker.env" . | trim | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 8081}
            {{- if .Values.picker.enabled }}
            - {name: picker, containerPort: 9002}
            {{- end }}
          {{- /* These answer as the picker's gRPC health does, which a kubelet cannot ask over TLS. */}}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
          {{- if semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}
          # An idle router skips --shutdown-delay, and the Service may not yet know that it is going.
          lifecycle:
            preStop: {sleep: {seconds: 5}}
          {{- end }}
          resources: {{- toYaml $router.resources | nindent 12 }}
          {{- include "stoker.confined" . | nindent 10 }}
          volumeMounts:
            - {name: secrets, mountPath: /etc/stoker, readOnly: true}
            {{- if $router.rules }}
            - {name: rules, mountPath: /etc/stoker-rules, readOnly: true}
            {{- end }}
            - {name: home, mountPath: /var/lib/stoker}
      volumes:
        # A whole folder, since Kubernetes does not update a subPath and the keys reload.
        - name: secrets
          secret: {secretName: {{ include "stoker.secret" . }}, defaultMode: 0440}
        {{- if $router.rules }}
        - name: rules
          configMap: {name: {{ $name }}-rules}
        {{- end }}
        - name: home
          emptyDir: {sizeLimit: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  selector: {app.kubernetes.io/name: {{ $name }}}
  ports:
    - {name: http, port: 8080, targetPort: http}
    {{- if .Values.picker.enabled }}
    - {name: grpc-picker, port: 9002, targetPort: picker, appProtocol: {{ .Values.picker.plaintext | ternary "kubernetes.io/h2c" "http2" }}}
    {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: {{ $name }}}
