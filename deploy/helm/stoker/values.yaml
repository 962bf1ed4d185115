# Give `pods` for engines that you already run, or `engines` for the chart to run them.
# The folder examples has a file for each use. Objects are named after the release.

# Stoker's image, which you build from the repository's Dockerfile. None is published.
image: ""
# Names of Secrets for pulling images.
imagePullSecrets: []

# A Secret that you make, by default named as the release. The chart never writes it.
#   admin-token, bus-token, tenant-secret   always
#   api-keys                                with router.apiKeys
#   peer-secret                             with a store's `share`
#   hf-token, engine-api-key                if the model is gated, or your engines ask for a key
secretName: ""

# Engines that you already run, in the release's namespace. Give a selector or a pool.
pods:
  # A label selector that matches only engines, such as app=vllm.
  selector: ""
  # Their port. With 0, it is the one named http, or else 8000, or else the only one.
  port: 0
  # An InferencePool that exists already.
  inferencePool: ""

router:
  replicas: 2
  # Whether clients need a key from the Secret's api-keys.
  apiKeys: true
  # Whether routers may patch pods, to say which should go first when a Deployment shrinks.
  deletionCost: false
  # How long a request waits for a model that has no pod, such as 10m. Scaling to zero needs it.
  wakeTimeout: ""
  # How long a router that is told to stop has for its requests.
  shutdownSeconds: 120
  # The text of a rules file, as from --set-file router.rules=rules.yaml. A change of it restarts no router.
  rules: ""
  # More flags for `stoker serve`, such as --slo-ttft=3s.
  args: []
  # Each variable has a string, or what a pod takes as valueFrom.
  env:
    # Keep it below the memory limit.
    GOMEMLIMIT: 3GiB
  resources:
    requests: {cpu: "1", memory: 1Gi}
    limits: {memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}

# The routers also serve a gateway as its endpoint picker, on port 9002.
# Unless pods.inferencePool names one, the chart makes an InferencePool for them.
picker:
  enabled: false
  # Otherwise it speaks TLS, with a self-signed certificate.
  plaintext: false

# With a name, the chart adds an HTTPRoute from that Gateway to the routers, or to the picker's pool.
gateway:
  name: ""
  # Where the gateway runs. The default is the release's namespace.
  namespace: ""

# The NATS server through which routers, agents and stores act as one.
bus:
  image: nats:2.15.3
  resources:
    requests: {cpu: 250m, memory: 128Mi}
    limits: {memory: 1Gi}

# Groups of vLLM pods, each with an agent. A key names the group's Deployment, and its value
# has the model and whatever differs from engineDefaults:
#   qwen: {model: Qwen/Qwen3-8B, replicas: 4}
engines: {}

# A group's value replaces the one here, except that `env` and `store` are merged.
engineDefaults:
  image: vllm/vllm-openai:v0.32.0
  # A StatefulSet keeps a volume for each pod, but cannot surge, nor remove the pod that Stoker chose.
  kind: Deployment
  # It is not used for a group under `scaling`.
  replicas: 2
  # prefill, decode or both. The image then needs the Python package nixl.
  role: ""
  # More flags for `vllm serve`.
  args: []
  env: {}
  # With a store, leave room in the memory for its hostGiB.
  resources:
    requests: {cpu: "4", memory: 32Gi}
    limits: {memory: 32Gi, nvidia.com/gpu: 1}
  # Room for the weights and compiled kernels. A Deployment's pod downloads them at every start.
  dataGiB: 100
  # A PersistentVolumeClaim that all the pods can share, in place of that room.
  dataClaim: ""
  # Whether a new pod is ready before an old one goes. That needs one pod's GPUs to spare.
  surge: true
  # How long a pod that is told to stop has for its requests.
  shutdownSeconds: 120
  store:
    # The image then needs the connector: see deploy/kubernetes/store/Dockerfile.
    enabled: false
    hostGiB: 16
    diskGiB: 200
    # Whether stores fetch blocks from each other, and hand them over when they stop.
    share: false
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}

# Deployments for KEDA to size as the routers advise: groups of `engines`, or your own.
#   qwen: {min: 1, max: 8}
# For one of your own, add `model` and `role` if the routers serve several.
scaling: {}

# PodMonitors for the Prometheus operator.
monitors:
  enabled: false
  # The labels by which your Prometheus chooses its monitors.
  labels: {}

# The policies cover only the chart's own pods.
networkPolicy:
  enabled: true
  # It may reach the admin ports, and the engines, whose metrics share a port with their API.
  monitoringNamespace: monitoring
  # It may reach the routers' admin port, when there is `scaling`.
  kedaNamespace: keda
