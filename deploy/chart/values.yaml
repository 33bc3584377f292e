image:
  repository: moeserve # where you pushed your build of deploy/Dockerfile
  tag: "" # the chart's appVersion if empty
  digest: "" # wins over the tag
  pullPolicy: IfNotPresent
  pullSecrets: [] # names

# A Hugging Face name, or a folder in a volume.
model: ibm-granite/granite-3.1-1b-a400m-instruct
# Further flags of `moeserve serve`, such as --max-model-len=32K.
args: []

# Whole copies of the layout below. Ignored under KEDA.
replicas: 1
# A pod gets data * tensor / nodes GPUs.
parallel:
  data: 1
  tensor: 1
  expert: false
  nodes: 1 # more than one makes a LeaderWorkerSet in place of the Deployment

gpu:
  enabled: true
  resource: nvidia.com/gpu
resources:
  requests: {cpu: "4", memory: 16Gi}
sharedMemory: 2Gi # /dev/shm, for NCCL; what is used counts towards the pod's memory

# For parallel.nodes above 1. Its rdma also serves split.
multiNode:
  port: 29501
  nccl: {} # variables, such as NCCL_IB_HCA: mlx5
  rdma:
    resources: {} # for each pod, such as rdma/ib: 1
    # The one security exception, made only if there are RDMA resources: user 0 with IPC_LOCK alone.
    # Turn it off where the container runtime sets no limit on locked memory.
    lockMemory: true

# Adds prefill workers and a router, and makes the replicas above decode workers.
split:
  enabled: false
  peers: [] # the cluster's pod networks, such as 10.244.0.0/16
  prefill:
    replicas: 1
    args: [] # after the args above
    parallel: {} # data, tensor or expert, where they differ from the decode workers'
  router:
    replicas: 1
    args: [] # further flags of vllm-router
    resources:
      requests: {cpu: "1", memory: 1Gi}

# Each cache gets a new claim, unless `volume` holds a source, such as {emptyDir: {}} or
# {persistentVolumeClaim: {claimName: models}}. A new claim that several pods share must be ReadWriteMany.
caches:
  models: {size: 100Gi, storageClass: "", accessMode: ReadWriteOnce, volume: {}}
  kernels: {size: 5Gi, storageClass: "", accessMode: ReadWriteOnce, volume: {}}

# Name a Secret of yours and its key, or give a value for the chart to store.
secrets:
  apiKey: {existingSecret: "", key: api-key, value: ""}
  hfToken: {existingSecret: "", key: hf-token, value: ""}

ports:
  http: 8000
  grpc: 50051
service:
  type: ClusterIP
  annotations: {}

probes:
  startupSeconds: 3600 # to download, load and warm up
  liveness: {periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
  readiness: {periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 3}
drain:
  delaySeconds: 15 # a pod that is to stop serves on, while load balancers forget it
  timeoutSeconds: 300 # then open requests have this long
# A surge keeps one replica serving through an upgrade, but needs spare GPUs.
rollout:
  maxSurge: 0
  maxUnavailable: 1
disruptionBudget:
  enabled: true
  maxUnavailable: 1

# Only the release's own pods reach the ports between ranks, which have no authentication.
networkPolicy:
  enabled: true
  from: [] # the peers that may reach HTTP and gRPC, Prometheus among them; empty admits all
  egress: [] # rules; if there are any, only they, DNS and the release's own pods are allowed

monitoring:
  serviceMonitor: {enabled: false, interval: 15s, labels: {}}
  alerts: {enabled: false, labels: {}} # a PrometheusRule
  dashboard: {enabled: false, labels: {grafana_dashboard: "1"}} # a ConfigMap for Grafana's sidecar

# Reads the series that the ServiceMonitor collects.
keda:
  enabled: false
  prometheusAddress: ""
  authenticationRef: "" # a TriggerAuthentication with a bearer token for Prometheus
  minReplicas: 1
  maxReplicas: 4
  # Targets for each replica.
  waitingRequests: 5
  cacheUsage: 0.8
  scaleDownSeconds: 900 # load must stay low this long, since a replica is slow to come back

# The endpoint picker is installed apart from this chart.
inferencePool:
  enabled: false
  protocol: http # or grpc
  endpointPicker: {name: "", port: 9002, failureMode: FailOpen}
  gateways: [] # parentRefs; if there are any, an HTTPRoute leads from them to the pool

# A Job that waits for the server and runs `moeserve bench serve`, at each install and upgrade.
loadTest:
  enabled: false
  args: [--backend=openai-chat, --max-concurrency=8, --duration=60]
  resources:
    requests: {cpu: "1", memory: 1Gi}

# These go into the serving pods as they are.
env: []
envFrom: []
volumes: []
volumeMounts: []
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: [] # one for the GPU resource's taint is added
affinity: {}
topologySpreadConstraints: []
priorityClassName: ""
runtimeClassName: ""
serviceAccountName: ""
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
