# docker compose -f compose.yaml -f gpu.yaml up
services:
  moeserve:
    image: moeserve:0.1.0
    build:
      args:
        DEVICE: cuda
    command: ${MODEL:-Qwen/Qwen3-30B-A3B-FP8} ${FLAGS:-}
    shm_size: 16g # for NCCL
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
