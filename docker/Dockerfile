# From the repository's root, on amd64 or arm64:
#   docker build -f docker/Dockerfile --target device -t fedsim-device .
#   docker build -f docker/Dockerfile --target server -t fedsim-server .
# For an NVIDIA GPU, add --build-arg TORCH=cuda, and end the tag in :cuda.

# Any Debian or Ubuntu whose python3 is 3.11 or later.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS base
RUN apt-get update \
 && apt-get install --yes --no-install-recommends python3 \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/*
ENV PATH=/opt/fedsim/bin:$PATH

FROM base AS packages
RUN apt-get update \
 && apt-get install --yes --no-install-recommends binutils ca-certificates python3-venv
WORKDIR /source
ENV PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1 PIP_COMPILE=0 PIP_DISABLE_PIP_VERSION_CHECK=1
# pip's own settings, for a mirror or a folder of wheels.
ARG PIP_CERT
ARG PIP_FIND_LINKS
ARG PIP_INDEX_URL
ENV PIP_CERT=$PIP_CERT PIP_FIND_LINKS=$PIP_FIND_LINKS PIP_INDEX_URL=$PIP_INDEX_URL
# Debian's own pip is old, and tries old releases of most packages on its way to a solution.
RUN python3 -m venv --upgrade-deps /opt/fedsim

# PyTorch's build: cpu or cuda.
ARG TORCH=cpu
# An index to take PyTorch from instead, whichever build it has.
ARG TORCH_INDEX
COPY constraints.txt ./
COPY scripts/install_torch.py scripts/
RUN if [ -n "$TORCH_INDEX" ]; then \
      pip install --no-deps --constraint constraints.txt --index-url "$TORCH_INDEX" torch; \
    else \
      python scripts/install_torch.py --build "$TORCH"; \
    fi

# Whatever else your model or data function imports.
ARG EXTRA_PACKAGES
COPY pyproject.toml docker/requirements.py docker/trim.py ./
RUN python requirements.py device > requirements.txt \
 && pip install --constraint constraints.txt --requirement requirements.txt ${EXTRA_PACKAGES} \
 && python trim.py

FROM packages AS device-build
COPY . .
RUN pip install --no-deps --no-build-isolation . && python docker/check.py && pip uninstall --yes pip

FROM packages AS server-build
RUN python requirements.py server > requirements.txt \
 && pip install --constraint constraints.txt --requirement requirements.txt \
 && python trim.py
COPY . .
RUN pip install --no-deps --no-build-isolation . && python docker/check.py && pip uninstall --yes pip

FROM base AS runtime
RUN useradd --non-unique --uid 1000 --home-dir /tmp fedsim && install -d -o 1000 /bundle/data /bundle/state
COPY docker/entrypoint.sh /usr/local/bin/
ENV HOME=/tmp USER=fedsim PYTHONUNBUFFERED=1
# fedsim's record of the code that its user has approved must outlast the container.
ENV XDG_STATE_HOME=/bundle/state
WORKDIR /bundle
ENTRYPOINT ["sh", "/usr/local/bin/entrypoint.sh"]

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
