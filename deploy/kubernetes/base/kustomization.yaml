# Routers, a bus, and vLLM engines with an agent beside each. docs/kubernetes.md has the steps.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - router.yaml
  - bus.yaml
  - engine.yaml
  - network.yaml
