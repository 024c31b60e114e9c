# Two targets: cpu, which is the default, and cuda. docs/kubernetes.md says how to build them.

# Any image with glibc, and a python3 of 3.10 or later that can make environments.
ARG BASE=python:3.12-slim

FROM ${BASE} AS base
# The kernels are compiled for this, and not for the host that builds. On Arm, pass generic.
ARG PROCESSOR=x86-64-v3
ENV PATH=/opt/feedline/bin:$PATH \
    HOME=/tmp \
    NUMBA_CACHE_DIR=/tmp/kernels \
    NUMBA_CPU_NAME=$PROCESSOR \
    NUMBA_CPU_FEATURES="" \
    FEEDLINE_INDEX_DIR=/tmp/indexes \
    FEEDLINE_LOG_FORMAT=json

FROM base AS sources
COPY pyproject.toml README.md LICENSE /source/
COPY client /source/client
COPY server /source/server
COPY deploy/image /source/image

FROM sources AS build-cuda
ARG PIP_NO_INDEX PIP_FIND_LINKS
ARG EXTRAS=etcd,s3
ARG CUDA=cuda13
RUN sh /source/image/install "$CUDA,$EXTRAS"

FROM sources AS build-cpu
ARG PIP_NO_INDEX PIP_FIND_LINKS
ARG EXTRAS=etcd,s3
RUN sh /source/image/install "server,$EXTRAS"

FROM base AS runtime
USER 65532:65532
EXPOSE 7460 7461
ENTRYPOINT ["/opt/feedline/bin/start"]
CMD ["--help"]

# CUDA's libraries come as wheels, and the container runtime brings the driver.
FROM runtime AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=build-cuda /opt/feedline /opt/feedline

FROM runtime AS cpu
COPY --from=build-cpu /opt/feedline /opt/feedline
