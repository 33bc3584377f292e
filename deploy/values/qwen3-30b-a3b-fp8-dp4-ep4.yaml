# Four GPUs in one node. Each has its own requests and a quarter of the experts.
model: Qwen/Qwen3-30B-A3B-FP8
args:
  - --api-server-count=2
parallel:
  data: 4
  expert: true
resources:
  requests: {cpu: "16", memory: 96Gi}
sharedMemory: 16Gi
