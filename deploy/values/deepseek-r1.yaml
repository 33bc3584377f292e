# Eight H200s in one node. For a few fast requests, set parallel to {data: 1, tensor: 8, expert: false}.
model: deepseek-ai/DeepSeek-R1
args:
  - --max-model-len=64K
  - --max-num-batched-tokens=4096
  - --api-server-count=4
parallel:
  data: 8
  expert: true
resources:
  requests: {cpu: "32", memory: 256Gi}
sharedMemory: 16Gi
caches:
  models: {size: 1Ti}
probes:
  startupSeconds: 10800 # the first start downloads about 690 GB
drain:
  timeoutSeconds: 900 # reasoning is long
