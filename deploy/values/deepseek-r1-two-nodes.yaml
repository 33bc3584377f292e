# Two nodes of eight H100s or H200s, joined by RDMA. It needs the LeaderWorkerSet controller, an RDMA device
# plug-in, ReadWriteMany storage, and a namespace that allows the exception under multiNode.rdma.lockMemory.
model: deepseek-ai/DeepSeek-R1
args:
  - --max-model-len=64K
  - --max-num-batched-tokens=2048
  - --api-server-count=4
parallel:
  data: 16
  expert: true
  nodes: 2
multiNode:
  nccl:
    NCCL_NET: IB # fail, where NCCL would fall back to TCP; this covers RoCE too
    NCCL_DEBUG: WARN
  rdma:
    resources:
      rdma/ib: 1 # use the name that your device plug-in advertises
resources:
  requests: {cpu: "32", memory: 256Gi}
sharedMemory: 16Gi
caches:
  models: {size: 1Ti, accessMode: ReadWriteMany}
  kernels: {accessMode: ReadWriteMany}
probes:
  startupSeconds: 10800 # the first start downloads about 690 GB
drain:
  timeoutSeconds: 900 # reasoning is long
