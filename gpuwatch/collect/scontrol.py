"""Reads what `scontrol show job -d` and `scontrol show node` print."""

import re

from gpuwatch.model.maintenance import SchedulerDrain
from gpuwatch.model.schedulers import SlurmJob
from gpuwatch.patterns import node_matches
from gpuwatch.text import MIB, shortened

_JOB_START = re.compile(r"^(?=JobId=[0-9])", re.MULTILINE)
_NODE_LINE = re.compile(r"^ +Nodes=(\S+) CPU_IDs=(\S*) (?:Mem=([0-9]{1,12}) )?.*?\bGRES(?:_IDX)?=(\S*)", re.MULTILINE)
_HOLDS_ITS_NODES = ("RUNNING", "SUSPENDED", "CONFIGURING", "STOPPED", "SIGNALING")
# The parts of a node's state with which Slurm starts no ordinary job there. The first that applies is shown.
_OUT_OF_SERVICE = {
    "DOWN": "down",
    "DRAIN": "drained",
    "FAIL": "failing",
    "MAINT": "reserved for maintenance",
    "MAINTENANCE": "reserved for maintenance",
}
_REASON = re.compile(r"^ +Reason=(.*?)(?: \[[^\[\]@]{0,100}@[^\[\]]{0,100}\])?\r?$", re.MULTILINE)
_MAX_REASON_CHARS = 300


def read_job(reply: str, job_id: str, node: str, runs_here: bool) -> SlurmJob:
    """`runs_here` says that the job is surely on this node, whatever Slurm calls it. A bad reply is a ValueError."""
    # For the id of an array or a heterogeneous job, the reply has all its parts.
    blocks = _JOB_START.split(reply.replace("\r\n", "\n"))
    block = next((block for block in blocks if block.startswith(f"JobId={job_id} ")), "")
    heading, _, body = block.partition("\n")
    ids, _, name = heading.partition(" JobName=")  # a name may hold anything, so fields are not looked for in it
    state = _field(body, "JobState")
    if state is None:
        raise ValueError(f"it does not describe job {job_id}")
    array = [_field(ids, "ArrayJobId"), _field(ids, "ArrayTaskId")]
    lines = _NODE_LINE.findall(body.partition("\n   Command=")[0]) if state in _HOLDS_ITS_NODES else []
    ours = [line for line in lines if node_matches(node, line[0])]
    if not ours and runs_here and len(lines) == 1:  # Slurm knows this node by another name
        ours = lines
    _, cpu_ids, mebibytes, gres = ours[0] if ours else ("", "", "", None)
    return SlurmJob(
        id=job_id,
        name=name.strip() or None,
        user=(_field(body, "UserId") or "").partition("(")[0] or None,
        account=_field(body, "Account"),
        partition=_field(body, "Partition"),
        array_id="{}_{}".format(*array) if all(array) else None,
        gres=gres,
        cpus=_count_cpus(cpu_ids) or None,
        ram=int(mebibytes or 0) * MIB or None,  # it is 0 where Slurm does not share out memory
    )


def read_node_drain(reply: str) -> SchedulerDrain | None:
    """None for a node that is in service, and for a reply that gives no state."""
    state = re.search(r"^ +State=(\S+)", reply, re.MULTILINE)
    flags = re.findall(r"[A-Z_]+", state[1]) if state else []
    word = next((word for flag, word in _OUT_OF_SERVICE.items() if flag in flags), None)
    if word is None:
        return None
    reason = _REASON.search(reply)
    return SchedulerDrain(
        scheduler="slurm", state=word, reason=shortened(reason[1].strip(), _MAX_REASON_CHARS) if reason else None
    )


def _count_cpus(ids: str) -> int:
    """6 for `0-3,8-9`."""
    return sum(
        int(last or first) - int(first) + 1 for first, last in re.findall(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", ids)
    )


def _field(text: str, name: str) -> str | None:
    match = re.search(rf"(?:^|\s){name}=(\S+)", text)
    return match[1] if match and match[1] != "(null)" else None
