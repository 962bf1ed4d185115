# scripts/manifests.sh writes this file from deploy/helm/stoker.
---
# An engine asks for no key, and its event sockets carry prompts' tokens.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: engine
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: stoker-engine}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: stoker}
      ports: [{port: 8000}]
    # The metrics of the agent, the store and vLLM.
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: "monitoring"}
      ports: [{port: 8090}, {port: 8082}, {port: 8000}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: stoker-bus
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: stoker-bus}
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: app.kubernetes.io/name, operator: In, values: [stoker, stoker-engine]}
      ports: [{port: 4222}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: stoker
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: stoker}
  ingress:
    - ports: [{port: 8080}]
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: "monitoring"}
      ports: [{port: 8081}]
