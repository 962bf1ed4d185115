# scripts/manifests.sh writes this file from deploy/helm/stoker.
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: stoker-bus
data:
  stoker.conf: |
    port: 4222
    http_port: 8222
    authorization { token: $QUOTED_TOKEN }
---
apiVersion: v1
kind: Service
metadata:
  name: stoker-bus
spec:
  selector: {app.kubernetes.io/name: stoker-bus}
  ports:
    - {name: nats, port: 4222, targetPort: nats}
---
# One server, with no state. While it is away, routers keep serving the workers that they know.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stoker-bus
spec:
  replicas: 1
  # Two servers at once would split the fleet.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: stoker-bus}
  template:
    metadata:
      labels: {app.kubernetes.io/name: stoker-bus}
    spec:
      automountServiceAccountToken: false
      # A Service named stoker or vllm would otherwise set STOKER_* or VLLM_* variables.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: nats
          image: "nats:2.15.3"
          args: [--config, /etc/nats/stoker.conf]
          env:
            - name: BUS_TOKEN
              valueFrom: {secretKeyRef: {name: stoker, key: bus-token}}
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
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 250m
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/nats, readOnly: true}
      volumes:
        - name: config
          configMap: {name: stoker-bus}
