# The default Granite model with no GPU and no storage class, to try the chart on any cluster.
image:
  tag: 0.1.0-cpu
args:
  - --max-model-len=4K
  - --kv-cache-memory-bytes=1G
  - --max-num-seqs=8
  - --max-num-batched-tokens=256
gpu:
  enabled: false
resources:
  requests: {cpu: "2", memory: 8Gi}
  limits: {memory: 8Gi}
sharedMemory: 64Mi
caches:
  models:
    volume: {emptyDir: {}}
  kernels:
    volume: {emptyDir: {}}
probes:
  startupSeconds: 1200
drain:
  delaySeconds: 5
  timeoutSeconds: 45
loadTest:
  args:
    - --backend=openai-chat
    - --max-concurrency=2
    - --num-prompts=8
    - --random-input-len=64
    - --random-output-len=16
