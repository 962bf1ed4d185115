apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: engine
spec:
  template:
    spec:
      initContainers:
        # First to start, and so last to stop.
        - name: store
          restartPolicy: Always
          image: stoker
          args:
            - store
            - --socket=/run/stoker/store.sock
            - --host-size=16GiB
            - --disk-dir=/var/lib/stoker/blocks
            - --disk-size=200GiB
            - --admin=:8082
            - --admin-open-metrics
            - --log-format=json
          env:
            - name: STOKER_ADMIN_TOKEN
              valueFrom: {secretKeyRef: {name: stoker, key: admin-token}}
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
            limits: {memory: 18Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/stoker}
            - {name: blocks, mountPath: /var/lib/stoker}
        - name: vllm
          image: vllm-stoker
          resources:
            requests: {memory: 48Gi}
            limits: {memory: 48Gi}
          volumeMounts:
            - {name: socket, mountPath: /run/stoker}
      containers:
        - name: agent
          image: stoker
          env:
            # A variable is expanded only from those before it, and a merge puts these first.
            - name: POD_NAME
            - name: POD_IP
            - name: STOKER_WORKER
              value: http://127.0.0.1:8000,id=$(POD_NAME),advertise=http://$(POD_IP):8000,store=/run/stoker/store.sock
          volumeMounts:
            - {name: socket, mountPath: /run/stoker}
      volumes:
        - name: socket
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
