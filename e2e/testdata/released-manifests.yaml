# What a cluster cannot change of the released deploy/kubernetes/base. The test adds the claim of store.
apiVersion: v1
kind: List
items:
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: stoker}
    spec:
      selector: {matchLabels: {app.kubernetes.io/name: stoker}}
      template:
        metadata: {labels: {app.kubernetes.io/name: stoker}}
        spec: {containers: [{name: router, image: stoker}]}
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: stoker-bus}
    spec:
      strategy: {type: Recreate}
      selector: {matchLabels: {app.kubernetes.io/name: stoker-bus}}
      template:
        metadata: {labels: {app.kubernetes.io/name: stoker-bus}}
        spec: {containers: [{name: nats, image: nats}]}
  - {apiVersion: v1, kind: Service, metadata: {name: stoker}, spec: {ports: [{name: http, port: 8080}]}}
  - {apiVersion: v1, kind: Service, metadata: {name: stoker-bus}, spec: {ports: [{name: nats, port: 4222}]}}
  - {apiVersion: v1, kind: Service, metadata: {name: engine}, spec: {clusterIP: None, selector: {app.kubernetes.io/name: stoker-engine}}}
  - {apiVersion: v1, kind: ConfigMap, metadata: {name: stoker-bus}}
  - {apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: stoker}}
  - {apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: engine}}
  - {apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: stoker}}
  - {apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: stoker-bus}}
  - {apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: engine}}
  - apiVersion: apps/v1
    kind: StatefulSet
    metadata: {name: engine}
    spec:
      podManagementPolicy: Parallel
      serviceName: engine
      selector: {matchLabels: {app.kubernetes.io/name: stoker-engine}}
      template:
        metadata: {labels: {app.kubernetes.io/name: stoker-engine}}
        spec: {containers: [{name: agent, image: stoker}]}
      volumeClaimTemplates:
        - {metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 100Gi}}}}
