# From the repository's root, on amd64 or arm64:
#   docker build -f docker/Dockerfile --target device -t fedsim-device .
#   docker build -f docker/Dockerfile --target server -t fedsim-server .

# Any Debian or Ubuntu whose python3 is 3.11 or later.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS base
RUN apt-get update \
 && apt-get install --yes --no-install-recommends python3 \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/*

FROM base AS device-build
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates python3-pip
# The index of PyTorch's CPU builds, for a small image. Left out: whichever build pip finds.
ARG TORCH_INDEX
# Whatever else your model or data function imports.
ARG EXTRA_PACKAGES
ENV PIP_NO_CACHE_DIR=1 PIP_PYTHON=/opt/fedsim/bin/python
WORKDIR /source
COPY constraints.txt pyproject.toml docker/requirements.py ./
RUN python3 -m venv --without-pip /opt/fedsim \
 && pip install --no-deps --constraint constraints.txt ${TORCH_INDEX:+--index-url $TORCH_INDEX} torch \
 && { grep -q '^cuda.* = None' /opt/fedsim/lib/*/site-packages/torch/version.py \
      || echo "This PyTorch is a CUDA build, which adds gigabytes. TORCH_INDEX can name CPU builds."; } \
 && python3 requirements.py device > requirements.txt \
 && pip install --requirement requirements.txt ${EXTRA_PACKAGES} \
 && cd /opt/fedsim/lib/*/site-packages \
 && rm -rf torch/include torch/test torch/bin/test_* /opt/fedsim/bin/uv /opt/fedsim/bin/uvx
COPY . .
RUN pip install --no-deps .

FROM device-build AS server-build
RUN python3 requirements.py server > requirements.txt && pip install --requirement requirements.txt

FROM base AS runtime
RUN useradd --non-unique --uid 1000 --home-dir /tmp fedsim && install -d -o 1000 /bundle/data /bundle/state
ENV PATH=/opt/fedsim/bin:$PATH HOME=/tmp USER=fedsim PYTHONUNBUFFERED=1
WORKDIR /bundle
ENTRYPOINT ["fedsim", "deploy"]

FROM runtime AS server
RUN apt-get update \
 && apt-get install --yes --no-install-recommends nginx-light \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/*
COPY --from=server-build /opt/fedsim /opt/fedsim
USER 1000
VOLUME /bundle
EXPOSE 8443
HEALTHCHECK --start-period=2m CMD find /bundle/status.json -mmin -1 | grep -q .
CMD ["serve", "/bundle", "--listen=0.0.0.0"]

FROM runtime AS device
COPY --from=device-build /opt/fedsim /opt/fedsim
USER 1000
VOLUME /bundle/data /bundle/state
HEALTHCHECK --start-period=3m CMD find /bundle/state/alive -mmin -1 | grep -q .
CMD ["join", "/bundle"]
