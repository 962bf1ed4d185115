# scripts/manifests.sh writes this file from deploy/helm/stoker.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: stoker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: stoker}
---
apiVersion: v1
kind: Service
metadata:
  name: stoker
spec:
  selector: {app.kubernetes.io/name: stoker}
  ports:
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stoker
spec:
  replicas: 2
  # A router is ready only once an engine is.
  progressDeadlineSeconds: 2400
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: stoker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: stoker}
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
      # More than --shutdown-grace.
      terminationGracePeriodSeconds: 135
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: stoker}
      containers:
        - name: router
          image: "stoker"
          args:
            - serve
            - --listen=:8080
            - --admin=:8081
            - --api-key-file=/etc/stoker/api-keys
            - --tenant-secret-file=/etc/stoker/tenant-secret
            - --admin-open-metrics
            - --max-body-memory=1GiB
            - --shutdown-delay=5s
            - --shutdown-grace=2m
            - --log-format=json
          env:
            # A variable, so that stoker ctl finds it under kubectl exec.
            - name: STOKER_ADMIN_TOKEN
              valueFrom: {secretKeyRef: {name: stoker, key: admin-token}}
            - name: BUS_TOKEN
              valueFrom: {secretKeyRef: {name: stoker, key: bus-token}}
            - name: STOKER_BUS
              value: nats://$(BUS_TOKEN)@stoker-bus:4222
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: stoker, key: hf-token, optional: true}}
            - name: GOMEMLIMIT
              value: "3GiB"
          ports:
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 8081}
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
          resources:
            limits:
              memory: 4Gi
            requests:
              cpu: "1"
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secrets, mountPath: /etc/stoker, readOnly: true}
            - {name: home, mountPath: /var/lib/stoker}
      volumes:
        # A whole folder, since Kubernetes does not update a subPath and the keys reload.
        - name: secrets
          secret: {secretName: stoker, defaultMode: 0440}
        - name: home
          emptyDir: {sizeLimit: 2Gi}
