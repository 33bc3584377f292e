# One GPU of 48 GB or more.
model: Qwen/Qwen3-30B-A3B-FP8
resources:
  requests: {cpu: "6", memory: 48Gi}
