# detalign's dependencies, so that a trial starts without installing anything. detalign itself comes with each
# experiment's context, so the image needs a rebuild only when pyproject.toml or constraints.txt change.
#   docker build -t REGISTRY/detalign .

# DeepSpeed asks nvcc for the CUDA version, and compiles its fused optimizers on first use: hence "devel".
ARG BASE=nvidia/cuda:13.0.1-devel-ubuntu24.04
FROM ${BASE}

# g++ and python3-dev are also for Triton, which FlexAttention compiles with.
# sshd and pdsh are for determined.launch.deepspeed on several nodes, the ibverbs packages for NCCL over InfiniBand.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates g++ git ibverbs-providers libaio-dev libibverbs1 libnss-extrausers \
        openssh-client openssh-server pdsh python3 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* \
    && mkdir -p /run/sshd

# A trial that does not run as root has its user in /run/determined/etc, and ssh must find it there.
RUN rm -rf /var/lib/extrausers \
    && ln -s /run/determined/etc /var/lib/extrausers \
    && sed -i -E '/^(passwd|group|shadow):/ s/$/ extrausers/' /etc/nsswitch.conf

ARG PROJECT=.
COPY ${PROJECT}/pyproject.toml ${PROJECT}/constraints.txt /opt/detalign/
RUN python3 -m venv /opt/detalign/venv \
    && /opt/detalign/venv/bin/pip install --no-cache-dir uv \
    && /opt/detalign/venv/bin/uv pip install --no-cache --compile-bytecode --python /opt/detalign/venv \
        --requirements /opt/detalign/pyproject.toml --extra images --constraints /opt/detalign/constraints.txt

# Determined's own `pip install --user` fails inside a virtual environment, and this one has the package already.
ENV PATH=/opt/detalign/venv/bin:${PATH} DET_SKIP_PIP_INSTALL=1
