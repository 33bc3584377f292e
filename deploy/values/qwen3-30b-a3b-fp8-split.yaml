# Three GPUs of 48 GB or more: one prefill worker and two decode workers, behind a router.
# Build the image with --build-arg SPLIT=true.
model: Qwen/Qwen3-30B-A3B-FP8
replicas: 2
split:
  enabled: true
  peers: [10.0.0.0/8] # narrow this to your cluster's pod network
  prefill:
    args: [--kv-offloading-size=32]
resources:
  requests: {cpu: "6", memory: 80Gi}
caches:
  models: {accessMode: ReadWriteMany}
  kernels: {accessMode: ReadWriteMany}
