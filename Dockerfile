# Untested: this image has never been built or run. See docs/operations.md.
# PyTorch's wheels carry CUDA, so the host needs only its driver and the NVIDIA Container Toolkit.
FROM python:3.12-slim

# Triton compiles a small C launcher when it first runs.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# A layer of its own, since it is several gigabytes and rarely changes.
ARG TORCH="torch==2.11.*"
RUN pip install --no-cache-dir "$TORCH"

COPY pyproject.toml README.md LICENSE /opt/sangam/
COPY src /opt/sangam/src
RUN pip install --no-cache-dir /opt/sangam

RUN useradd --uid 1000 --create-home sangam && install -d -o sangam /cache
USER 1000
# Mount /cache to keep the downloaded weights and the compiled kernels.
ENV HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton NVIDIA_DRIVER_CAPABILITIES=compute,utility

EXPOSE 8000
ENTRYPOINT ["sangam"]
CMD ["serve", "--host", "0.0.0.0"]
