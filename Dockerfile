# docker build --target cpu -t moonlet .        (or cuda, or rocm)
# docker run -p 127.0.0.1:8000:8000 -v ~/.cache:/root/.cache moonlet serve MODEL --host 0.0.0.0
# Add `--gpus all --ipc host` for NVIDIA, or `--device /dev/kfd --device /dev/dri --ipc host` for AMD.

FROM python:3.12-bookworm AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM python:3.12-slim-bookworm AS base
# A PDF need not embed its fonts. These stand in for the usual Western ones, and for Chinese, Japanese and Korean.
RUN apt-get update && apt-get install -y --no-install-recommends fonts-liberation fonts-wqy-zenhei \
    && rm -rf /var/lib/apt/lists/*
ENV PIP_NO_CACHE_DIR=1
EXPOSE 8000
ENTRYPOINT ["moonlet"]

# torch's GPU builds bring Triton and the vendor's libraries. Triton compiles its launcher when it first starts.
# NCCL and RCCL load libibverbs and a card's provider for InfiniBand and RoCE. Without those they fall back to TCP.
FROM base AS gpu
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

FROM gpu AS cuda
# GKE mounts the host's driver and its tools here, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install "$(ls /wheel/*.whl)[vad]"

FROM gpu AS rocm
ARG ROCM=7.2
RUN pip install "torch>=2.11" --index-url https://download.pytorch.org/whl/rocm${ROCM}
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install "$(ls /wheel/*.whl)[vad]"

FROM base AS cpu
RUN pip install "torch>=2.11" --index-url https://download.pytorch.org/whl/cpu
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install "$(ls /wheel/*.whl)[vad]"
