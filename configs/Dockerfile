# An image for configs/mpijob.yaml, as launcher and as worker. It has never been built or run.
# From the top of the repository:  docker build -f configs/Dockerfile -t topodiag .
FROM ubuntu:24.04

# The NVIDIA container runtime brings the driver, and the `cuda` extra the rest of CUDA with NCCL.
# For EFA, add Amazon's libfabric and the aws-ofi-nccl plugin.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates ibverbs-providers libibverbs1 openmpi-bin openssh-client openssh-server python3-venv \
    && rm -rf /var/lib/apt/lists/*

# The operator mounts each job's key read-only at /root/.ssh, with modes that sshd would refuse. It gives
# no host keys, so the launcher has none to check.
RUN mkdir -p /run/sshd \
    && printf 'StrictModes no\nPasswordAuthentication no\n' > /etc/ssh/sshd_config.d/topodiag.conf \
    && printf 'StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n' > /etc/ssh/ssh_config.d/topodiag.conf

# A rank that is started over ssh does not get the image's ENV, so the command goes on the usual PATH.
ARG EXTRA=cuda12
COPY pyproject.toml README.md /src/
COPY configs/suites /src/configs/suites
COPY reports /src/reports
COPY topodiag /src/topodiag
RUN python3 -m venv /opt/topodiag \
    && /opt/topodiag/bin/pip install --no-cache-dir "/src[${EXTRA}]" \
    && ln -s /opt/topodiag/bin/topodiag /usr/local/bin/topodiag

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
