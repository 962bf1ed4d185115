# What the folder store adds to base.values.yaml.
engines:
  engine:
    image: vllm-stoker
    store: {enabled: true}
    resources:
      requests: {cpu: "4", memory: 48Gi}
      limits: {memory: 48Gi, nvidia.com/gpu: 1}
