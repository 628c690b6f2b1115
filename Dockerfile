# docker build -t spillgate .                    the CUDA image
# docker build -t spillgate:cpu --target cpu .   a small one for the CPU
# Debian's and Ubuntu's archives drop old versions, so their packages are pinned only through the base images.
# hadolint global ignore=DL3008

FROM python:3.12.12-slim-bookworm AS cpu-build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/venv/bin:$PATH
WORKDIR /source
COPY constraints.txt .
# PyPI's torch would bring gigabytes of CUDA libraries.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN python -m venv /opt/venv \
    && pip install --no-cache-dir --constraint constraints.txt --index-url "$TORCH_INDEX" torch
COPY . .
RUN PIP_CONSTRAINT=/source/constraints.txt pip install --no-cache-dir .

FROM python:3.12.12-slim-bookworm AS cpu
# Any UID must be able to write the cache, whether or not a volume is mounted on it.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 tini \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --mode=1777 /cache
COPY --from=cpu-build /opt/venv /opt/venv
# USER names a UID that has no account, for the libraries that ask.
ENV PATH=/opt/venv/bin:$PATH HOME=/cache USER=spillgate HF_HOME=/cache/huggingface PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /cache
EXPOSE 8000
HEALTHCHECK --start-period=30m CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000, timeout=5); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["tini", "--", "spillgate", "serve", "--host", "0.0.0.0", "--port", "8000", "--device", "cpu"]

# Kernels are compiled at the first start, so the final image keeps nvcc, a C++ compiler and Python's headers.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04 AS cuda-base
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates g++ python3-dev python3-venv tini \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --mode=1777 /cache
ENV PATH=/opt/venv/bin:$PATH CUDA_HOME=/usr/local/cuda

FROM cuda-base AS cuda-build
WORKDIR /source
COPY constraints.txt requirements-flashinfer.txt ./
# torch brings its own Triton.
RUN python3 -m venv /opt/venv \
    && pip install --no-cache-dir --constraint constraints.txt torch \
    && pip install --no-cache-dir --no-deps --requirement requirements-flashinfer.txt
COPY . .
RUN PIP_CONSTRAINT=/source/constraints.txt pip install --no-cache-dir .

FROM cuda-base AS cuda
COPY --from=cuda-build /opt/venv /opt/venv
ENV HOME=/cache USER=spillgate HF_HOME=/cache/huggingface PYTHONUNBUFFERED=1 \
    TRITON_CACHE_DIR=/cache/triton FLASHINFER_WORKSPACE_BASE=/cache/flashinfer
USER 10001:10001
WORKDIR /cache
EXPOSE 8000
HEALTHCHECK --start-period=30m CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000, timeout=5); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
# With --device cuda, a container that was given no GPU stops and says so.
ENTRYPOINT ["tini", "--", "spillgate", "serve", "--host", "0.0.0.0", "--port", "8000", "--device", "cuda"]
