# An image for configs/job.yaml, and for configs/mpijob.yaml as launcher and as worker. It has never been
# built or run. From the top of the repository:  docker build -f configs/Dockerfile -t topodiag .
FROM ubuntu:24.04

# The NVIDIA container runtime brings the driver, and the `cuda` extra the rest of CUDA with NCCL.
# For EFA, add Amazon's libfabric and the aws-ofi-nccl plugin.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates ibverbs-providers infiniband-diags libibverbs1 python3-venv \
        openmpi-bin openssh-client openssh-server \
    && rm -rf /var/lib/apt/lists/*

# The operator mounts each job's key read-only at /root/.ssh, with modes that sshd would refuse. It gives
# no host keys, so the launcher has none to check.
RUN mkdir -p /run/sshd \
    && printf 'StrictModes no\nPasswordAuthentication no\n' > /etc/ssh/sshd_config.d/topodiag.conf \
    && printf 'StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n' > /etc/ssh/ssh_config.d/topodiag.conf

# job.yaml needs `torch`, for torchrun alone. PyTorch's usual wheel brings the NCCL of CUDA 13, whose files
# would replace those of `cuda12`. So with EXTRA=cuda12,torch, set TORCH_INDEX to its index of CPU wheels.
ARG EXTRA=cuda13,torch
ARG TORCH_INDEX=
COPY pyproject.toml README.md /src/
COPY configs/suites /src/configs/suites
COPY reports /src/reports
COPY topodiag /src/topodiag
RUN python3 -m venv /opt/topodiag \
    && if [ -n "$TORCH_INDEX" ]; then /opt/topodiag/bin/pip install --no-cache-dir -i "$TORCH_INDEX" torch; fi \
    && /opt/topodiag/bin/pip install --no-cache-dir "/src[${EXTRA}]"

# A rank that is started over ssh does not get the image's ENV, so the commands go on the usual PATH.
RUN ln -s /opt/topodiag/bin/topodiag /opt/topodiag/bin/torchrun /usr/local/bin/

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
