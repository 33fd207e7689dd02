# Any Debian 13 root will do, such as one made by debootstrap, and any image that holds /bin/micromamba.
ARG BASE=docker.io/library/debian:trixie-slim
ARG MICROMAMBA=docker.io/mambaorg/micromamba:latest
FROM ${MICROMAMBA} AS micromamba
FROM ${BASE}

# Triton compiles a small C launcher at run time, so it needs gcc.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --user-group user \
    && install --directory --owner user --group user /input /output \
    && mkdir -p /opt/ml/model

# Debian has no Python 3.15, and conda-forge's comes with the headers that Triton needs too.
# cuda-compat lets PyTorch's CUDA run on an older driver: see beam3r/challenge/driver.py.
COPY --from=micromamba /bin/micromamba /usr/local/bin/
RUN export MAMBA_ROOT_PREFIX=/tmp/conda \
    && micromamba create --yes --quiet --prefix /opt/python --channel conda-forge python=3.15 cuda-compat=13.2 \
    && rm -rf /tmp/conda \
    && /opt/python/bin/python -m venv /opt/venv

ENV PATH=/opt/venv/bin:/usr/local/bin:/usr/bin:/bin
WORKDIR /opt/app

COPY requirements.txt .
RUN pip install --no-cache-dir --only-binary :all: --requirement requirements.txt

# MAMBA=1 adds mamba-ssm, which only weights of the paper preset use. Its Mamba-3 kernels are Triton, and need neither
# its compiled extension nor its other dependencies.
ARG MAMBA=0
RUN if [ "$MAMBA" = 1 ]; then \
        pip install --no-cache-dir packaging setuptools wheel \
        && MAMBA_FORCE_BUILD=TRUE MAMBA_SKIP_CUDA_BUILD=TRUE \
            pip install --no-cache-dir --no-build-isolation --no-deps mamba-ssm==2.3.2.post1; \
    fi

# Triton's launcher compiles with a harmless warning, and the platform marks any job that writes to stderr.
RUN printf '#!/bin/sh\nexec gcc -w "$@"\n' >/usr/local/bin/quiet-gcc && chmod 755 /usr/local/bin/quiet-gcc
ENV CC=/usr/local/bin/quiet-gcc

COPY . .
RUN pip install --no-cache-dir --no-deps --editable . \
    && python -m compileall -q beam3r \
    && chmod -R a+rX /opt/app

# Only /tmp and /output are sure to be writable on the platform, which also lets nobody set variables at submission.
ENV XDG_CACHE_HOME=/tmp/cache \
    TRITON_CACHE_DIR=/tmp/cache/triton \
    TORCHINDUCTOR_CACHE_DIR=/tmp/cache/inductor \
    PYTORCH_KERNEL_CACHE_PATH=/tmp/cache/torch \
    CUDA_CACHE_PATH=/tmp/cache/cuda \
    NUMBA_CACHE_DIR=/tmp/cache/numba \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    BEAM3R_CUDA_COMPAT=/opt/python/cuda-compat \
    PYTHONUNBUFFERED=1 \
    BEAM3R_HOST=0.0.0.0

LABEL org.grand-challenge.api-method="invoke"
USER user
EXPOSE 4743
ENTRYPOINT ["/opt/venv/bin/python", "/opt/app/inference.py"]
