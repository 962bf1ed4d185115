# The base, with a store in each engine's pod. It needs the image of the Dockerfile beside this file.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
patches:
  - path: engine.yaml
