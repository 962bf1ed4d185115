# scripts/manifests.sh writes this file from deploy/helm/stoker.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: engine
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: stoker-engine}
---
apiVersion: v1
kind: Service
metadata:
  name: engine
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: stoker-engine}
  ports:
    - {name: http, port: 8000}
---
# vLLM is a sidecar of its agent, because Kubernetes stops sidecars last: the agent
# withdraws the worker and waits for its requests, and only then does vLLM get SIGTERM.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: engine
spec:
  replicas: 2
  podManagementPolicy: Parallel
  serviceName: engine
  selector:
    matchLabels: {app.kubernetes.io/name: stoker-engine}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: stoker-engine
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
        fsGroupChangePolicy: OnRootMismatch
      # The agent's --shutdown-grace, and time for the sidecars to stop.
      terminationGracePeriodSeconds: 180
      initContainers:
        - name: vllm
          restartPolicy: Always
          image: "vllm/vllm-openai:v0.32.0"
          command: [vllm, serve]
          args:
            - $(MODEL)
            - --port=8000
            - --enable-prompt-tokens-details
            - '--kv-events-config={"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}'
          env:
            - {name: MODEL, value: "Qwen/Qwen3-8B"}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: stoker, key: hf-token, optional: true}}
            # The image has no entry for this user.
            - {name: HOME, value: /home/vllm}
            - {name: USER, value: vllm}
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
          resources:
            limits:
              memory: 32Gi
              nvidia.com/gpu: 1
            requests:
              cpu: "4"
              memory: 32Gi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /home/vllm}
            - {name: shm, mountPath: /dev/shm}
      containers:
        - name: agent
          image: "stoker"
          args: [agent, "--listen=:8090", --shutdown-grace=2m, --log-format=json]
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: BUS_TOKEN
              valueFrom: {secretKeyRef: {name: stoker, key: bus-token}}
            - name: STOKER_BUS
              value: nats://$(BUS_TOKEN)@stoker-bus:4222
            - name: STOKER_WORKER
              value: http://127.0.0.1:8000,id=$(POD_NAME),advertise=http://$(POD_IP):8000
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
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /home/vllm, readOnly: true}
      volumes:
        # For vLLM's own processes.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
  volumeClaimTemplates:
    # The model's weights and vLLM's compiled kernels.
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
