"""Tells programs that answer requests, whose utilization follows their traffic, from batch jobs."""

import re

from gpuwatch.model.job import Owner
from gpuwatch.model.process import Process
from gpuwatch.ownership.launchers import program_of

_LAUNCHERS = ("vllm", "sglang")
# Kubernetes keeps the pods of these running for good.
_WORKLOAD_KINDS = (
    *("Deployment", "ReplicaSet", "DaemonSet", "Rollout", "LeaderWorkerSet"),
    *("InferenceService", "LLMInferenceService", "RayService", "NIMService"),
)
_PROGRAMS = re.compile(
    r"vllm.*|sglang.*|triton(server|_python_backend_stub)|trtllm-serve|text-(generation|embeddings)-.*|ollama.*"
    r"|torchserve|model_service_worker\.py|bentoml.*|uvicorn|gunicorn.*|fastapi|flask|streamlit|gradio"
    r"|lmdeploy|.*\.serve\..*|ray::ServeReplica.*|(.*[-_.])?serve(r|\.py|r\.py)?"
)


def is_serving(process: Process | None, owner: Owner) -> bool:
    if owner.job.workload_kind in _WORKLOAD_KINDS or owner.tree.kind in _LAUNCHERS:
        return True
    # A server's workers, such as uvicorn's, have no telling name, so their process tree has their parent's.
    names = process and program_of(process.command), owner.tree.name
    return any(name and _PROGRAMS.fullmatch(name) for name in names)
