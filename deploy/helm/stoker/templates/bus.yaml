{{- $name := print .Release.Name "-bus" -}}
# One server, with no state. While it is away, routers keep serving the workers that they know.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
spec:
  replicas: 1
  # Two servers at once would split the fleet.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: {{ $name }}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: {{ $name }}}
    spec:
      automountServiceAccountToken: false
      {{- include "stoker.pod" (list . .Values.router) | nindent 6 }}
      containers:
        - name: nats
          image: {{ quote .Values.bus.image }}
          args: [--config, /etc/nats/stoker.conf]
          env:
            {{- include "stoker.secretEnv" (list . "BUS_TOKEN" "bus-token") | nindent 12 }}
            # NATS parses a variable's value, and would take a token such as 12ab for a bad number.
            - name: QUOTED_TOKEN
              value: '"$(BUS_TOKEN)"'
          ports:
            - {name: nats, containerPort: 4222}
            - {name: monitor, containerPort: 8222}
          readinessProbe:
            httpGet: {path: /healthz, port: monitor}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: monitor}
            timeoutSeconds: 5
          resources: {{- toYaml .Values.bus.resources | nindent 12 }}
          {{- include "stoker.confined" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/nats, readOnly: true}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
data:
  stoker.conf: |
    port: 4222
    http_port: 8222
    authorization { token: $QUOTED_TOKEN }
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  selector: {app.kubernetes.io/name: {{ $name }}}
  ports:
    - {name: nats, port: 4222, targetPort: nats}
