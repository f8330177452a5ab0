# From the root of a clone: docker build --file deployments/containers/Dockerfile --tag "$IMAGE" .
# One image serves the flow and Ray's nodes, which need the same Python and the same Ray.
# torch's wheels bring CUDA and NCCL, and the container runtime brings the driver.
FROM python:3.12-slim

# torch.compile needs a compiler, and KubeRay's probes need wget.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ wget && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /src/
COPY prefect_gpusafe /src/prefect_gpusafe
RUN pip install --no-cache-dir "/src[demo,s3]" && rm -rf /src

# GKE mounts its driver there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

RUN useradd --create-home --uid 1000 trainer && install --directory --owner trainer /app /data
USER 1000
WORKDIR /app
COPY flows flows
