# A whole fleet: vLLM with agents and stores that share, roles, KEDA and monitors.
# Set engineDefaults.image to one that is built from deploy/kubernetes/store/Dockerfile.
engines:
  qwen:
    model: Qwen/Qwen3-8B
    # Stoker decides for each request whether one pod should prefill it for another.
    role: both
    # The parsers belong to the model. Without them, vLLM refuses agents' requests with tools.
    args:
      - --enable-auto-tool-choice
      - --tool-call-parser=hermes
      - --reasoning-parser=qwen3
    store: {enabled: true, share: true}
    resources:
      requests: {cpu: "4", memory: 48Gi}
      limits: {memory: 48Gi, nvidia.com/gpu: 1}
scaling:
  qwen: {min: 2, max: 8}
router:
  deletionCost: true
monitors:
  enabled: true
