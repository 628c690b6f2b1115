# docker build -t spillgate .                    the CUDA image
# docker build -t spillgate:cpu --target cpu .   a small one for the CPU
# Debian's and Ubuntu's archives drop old versions, so their packages are pinned only through the base images.
# Both images start as root only to choose a user: see docker/entrypoint.sh.
# hadolint global ignore=DL3008

ARG PYTHON_BASE=python:3.12.12-slim-bookworm

FROM $PYTHON_BASE AS cpu-build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/venv/bin:$PATH
WORKDIR /source
COPY constraints.txt .
# PyPI's torch would bring gigabytes of CUDA libraries.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN python3 -m venv /opt/venv \
    && pip install --no-cache-dir --constraint constraints.txt --index-url "$TORCH_INDEX" torch
COPY . .
RUN PIP_CONSTRAINT=/source/constraints.txt pip install --no-cache-dir .

FROM $PYTHON_BASE AS cpu
# Any UID must be able to write the cache, whether or not a volume is mounted on it, and to reach one under /root.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 tini \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --mode=1777 /cache \
    && chmod 711 /root
COPY --from=cpu-build /opt/venv /opt/venv
# USER names a UID that has no account, for the libraries that ask.
ENV PATH=/opt/venv/bin:$PATH HOME=/cache USER=spillgate PYTHONUNBUFFERED=1
COPY docker/entrypoint.sh /usr/local/bin/
WORKDIR /cache
EXPOSE 8000
HEALTHCHECK --start-period=30m CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000, timeout=5); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["entrypoint.sh", "tini", "--", "spillgate", "serve", "--host", "0.0.0.0", "--port", "8000", "--device", "cpu"]

# Triton's kernels and FlashInfer's rarer ones are compiled at the first start, so the image keeps its compilers.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04 AS cuda-base
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates g++ python3-dev python3-venv tini \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --mode=1777 /cache \
    && chmod 711 /root
ENV PATH=/opt/venv/bin:$PATH CUDA_HOME=/usr/local/cuda

FROM cuda-base AS cuda-build
WORKDIR /source
COPY constraints.txt requirements-flashinfer.txt ./
# torch brings its own Triton.
RUN python3 -m venv /opt/venv \
    && pip install --no-cache-dir --constraint constraints.txt torch numpy packaging requests tqdm \
    && pip install --no-cache-dir --no-deps --requirement requirements-flashinfer.txt
# The longest step by far, so it comes before the source. Each job may take some gigabytes of memory.
ARG FLASHINFER_CUDA_ARCH_LIST="8.0 9.0a 10.0f 12.0f" MAX_JOBS=8
COPY kernels/cuda/prebuild.py .
RUN FLASHINFER_WORKSPACE_BASE=/tmp python prebuild.py
COPY . .
RUN PIP_CONSTRAINT=/source/constraints.txt pip install --no-cache-dir ".[cuda]"

FROM cuda-base AS cuda
COPY --from=cuda-build /opt/venv /opt/venv
ENV HOME=/cache USER=spillgate FLASHINFER_WORKSPACE_BASE=/cache/flashinfer PYTHONUNBUFFERED=1
COPY docker/entrypoint.sh /usr/local/bin/
WORKDIR /cache
EXPOSE 8000
HEALTHCHECK --start-period=30m CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000, timeout=5); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
# With --device cuda, a container that was given no GPU stops and says so.
ENTRYPOINT ["entrypoint.sh", "tini", "--", "spillgate", "serve", "--host", "0.0.0.0", "--port", "8000", "--device", "cuda"]
