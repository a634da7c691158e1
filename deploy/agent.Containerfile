# Build from the root of the checkout: docker build -f deploy/agent.Containerfile -t gpuledger-agent .
# NVIDIA's library comes from the node and needs glibc, so Alpine will not do.
FROM python:3.13-slim

RUN --mount=type=bind,source=requirements.txt,target=/requirements.txt \
    python -m pip install --no-cache-dir --constraint /requirements.txt nvidia-ml-py
COPY gpuledger_agent /opt/gpuledger/gpuledger_agent
ENV PYTHONPATH=/opt/gpuledger PYTHONUNBUFFERED=1
# The pod's root is read-only, so each of the agent's processes would compile its modules anew.
RUN python -m compileall -q -x '/(test|pip)/' /opt/gpuledger \
    "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"

ENTRYPOINT ["python", "-m", "gpuledger_agent", "agent"]
