# From the repository's root: docker build -f deploy/Dockerfile -t moeserve:0.1.0 .
# CUDA's libraries come in torch's wheels, and the driver from the host, so the base needs no CUDA.
FROM debian:12-slim

# Triton compiles its launchers with gcc against Python's headers. NCCL needs ibverbs for RDMA.
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates curl gcc ibverbs-providers libc6-dev libibverbs1 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/moeserve
ENV PATH=/opt/moeserve/bin:$PATH

# `cuda` or `cpu`. torch has a layer of its own, since it is large and seldom changes.
ARG DEVICE=cuda
ARG CPU_INDEX=https://download.pytorch.org/whl/cpu
RUN case "$DEVICE" in \
        cuda) pip install --no-cache-dir torch==2.11.0 triton==3.6.0 ;; \
        cpu) pip install --no-cache-dir --extra-index-url "$CPU_INDEX" torch==2.13.0+cpu triton==3.6.0 ;; \
        *) echo "DEVICE must be cuda or cpu, not $DEVICE." >&2; exit 1 ;; \
    esac

# `true` adds NIXL, which is under NVIDIA's licence, and a router, for split prefill and decode.
ARG SPLIT=false
RUN if [ "$SPLIT" = true ]; then pip install --no-cache-dir nixl-cu13==1.5.2 vllm-router==0.1.17; fi

COPY . /src
# hadolint ignore=DL3013
RUN pip install --no-cache-dir "/src[report,tracing]" \
    && groupadd --gid 10001 moeserve \
    && useradd --no-log-init --uid 10001 --gid 10001 --home-dir /tmp --no-create-home moeserve \
    && install -d -o 10001 -g 10001 /cache/models /cache/kernels

# Everything that is written goes to the two caches, /tmp or /dev/shm, so the root can be read-only.
ENV HOME=/tmp \
    HF_HOME=/cache/models \
    TRITON_CACHE_DIR=/cache/kernels/triton \
    CUDA_CACHE_PATH=/cache/kernels/cuda \
    MOESERVE_TUNING_DIR=/cache/kernels/tuning
# torch asks for the user's name, which a platform's own user id does not have. GKE mounts the driver there.
ENV USER=moeserve \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

USER 10001:10001
WORKDIR /tmp
VOLUME ["/cache/models", "/cache/kernels"]
EXPOSE 8000 50051
HEALTHCHECK --start-period=1h CMD ["curl", "--fail", "--silent", "http://127.0.0.1:8000/health"]
ENTRYPOINT ["moeserve", "serve", "--host=0.0.0.0"]
