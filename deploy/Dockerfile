# From the repository's root: docker build -f deploy/Dockerfile -t gpuslice .
# NVIDIA's container runtime adds the driver and the MPS programs when the container starts.
FROM debian:12-slim AS build
WORKDIR /source
COPY deps deps
COPY tools/install-deps tools/
RUN tools/install-deps build
COPY . .
RUN cmake -S . -B /build -G Ninja && cmake --build /build && cmake --install /build --strip --prefix /stage

FROM debian:12-slim
RUN apt-get update && \
    apt-get install -y --no-install-recommends libcurl4 libgrpc++1.51 libprotobuf32 && \
    rm -rf /var/lib/apt/lists/*
COPY --from=build /stage/bin/gpuslice /stage/bin/gpusliced /stage/bin/gpuslice-kubernetes /stage/bin/gpuslice-load /usr/bin/
COPY --from=build /stage/lib/libgpuslice-quota.so /usr/lib/
COPY --from=build /stage/lib/gpuslice/metrics-server /usr/lib/gpuslice/
CMD ["gpuslice", "--help"]
