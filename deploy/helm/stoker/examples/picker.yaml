# The endpoint picker of a gateway, with a new InferencePool and an HTTPRoute to it.
# To serve a pool that you have, give only pods.inferencePool, and leave out the gateway.
pods:
  selector: app=vllm
  port: 8000
picker:
  enabled: true
gateway:
  name: inference-gateway
router:
  # The gateway admits the clients.
  apiKeys: false
