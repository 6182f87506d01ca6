"""Small nodes, described in a line, and a history that is fed with them."""

from gpuwatch.config.history import HistorySettings
from gpuwatch.config.settings import Settings
from gpuwatch.model.finding import Alert
from gpuwatch.model.gpu import Allocation, Gpu
from gpuwatch.model.job import Job
from gpuwatch.model.postmortem import Holder, PostMortem, PostMortemRecord
from gpuwatch.model.report import NodeReport, ProcessReport
from gpuwatch.rollups import RollupBuilder
from gpuwatch.text import GIB
from gpuwatch.usage.report import SortedReport

HOUR, DAY = 3600, 86400
MIDNIGHT = 20_000 * DAY  # a Friday, in UTC


def job(number, **fields):
    return Job(**{"kind": "slurm", "id": str(number), "name": "train", "account": "vision"} | fields)


def process(pid, user="user1", of=None, **fields):
    return ProcessReport(pid=pid, name="train.py", user=user, job=of or job(pid), **fields)


def holds(pid, gib=10, utilization=90, **fields):
    return Allocation(pid=pid, memory_used=gib and int(gib * GIB), sm_utilization=utilization, **fields)


def gpu(*allocations, index=0, **fields):
    readings = {
        "memory_total": 80 * GIB,
        "memory_used": sum(a.memory_used or 0 for a in allocations),
        "utilization": min(100, sum(a.sm_utilization or 0 for a in allocations)),
        "power_watts": 360,
        "temperature_celsius": 60,
        "allocations": allocations,
    }
    return Gpu(**{"index": index, "uuid": f"GPU-{index}"} | readings | fields)


def report(time, gpus=None, processes=None, elapsed=2, node="node1", **fields):
    """Unless told otherwise, each pid is a Slurm job of user1's with the same number."""
    gpus = tuple([gpu(holds(1))] if gpus is None else gpus)
    if processes is None:
        processes = map(process, {a.pid for card in gpus for a in card.allocations or ()})
    return NodeReport(
        node=node, time=time, elapsed=elapsed, version="1", gpus=gpus, processes=tuple(processes), **fields
    )


def alert(kind, pid, index=0, **fields):
    return Alert(
        **{
            "kind": kind,
            "severity": "warning",
            "confidence": "high",
            "gpus": (index,),
            "gpu_uuids": (f"GPU-{index}",),
            "pids": (pid,),
            "users": ("user1",),
            "job": job(pid),
            "summary": f"{kind} of {pid}.",
            "evidence": (),
            "fix": "Fix it.",
            "id": f"{kind}-{pid}",
            "state": "firing",
            "started_at": MIDNIGHT,
            "time": MIDNIGHT,
            "node": "node1",
            "revision": 1,
            "observed_at": MIDNIGHT,
        }
        | fields
    )


def postmortem(name, time=MIDNIGHT, node="node1", pid=1, recording=b"recording", **fields):
    victim = Holder(pid=pid, name="train.py", user="user1", job=job(pid), memory_used=79 * GIB)
    defaults = {"summary": "train.py likely ran out of memory.", "evidence": ("It grew.",), "alert_ids": ()}
    return PostMortemRecord(
        PostMortem(
            id=name,
            node=node,
            time=time,
            gpu=0,
            gpu_uuid="GPU-0",
            victim=victim,
            holders=(victim,),
            memory_total=80 * GIB,
            memory_free=0,
            likely_cause="growth",
            **defaults | fields,
        ),
        recording,
    )


def rolled_up(reports, firing=(), seconds=10):
    builder = RollupBuilder(seconds)
    return list(filter(None, [*(builder.add(each, firing) for each in reports), builder.flush()]))


def steady(start, seconds, gpus=None, every=10, firing=(), **fields):
    """The rollups of a node on which nothing changes."""
    times = range(start + every, start + seconds + 1, every)
    return rolled_up((report(time, gpus, elapsed=every, **fields) for time in times), firing)


def settings_with(**history):
    return Settings(history=HistorySettings(**history))


class Clock:
    def __init__(self, now=MIDNIGHT + DAY):
        self.now = now

    def __call__(self):
        return self.now


def live_until(history, clock, end):
    while clock.now < end:
        clock.now += HOUR
        history.maintain()


def usage(history, by="user", since=MIDNIGHT - DAY, until=None, page=range(100), **options):
    now = history.clock()
    return SortedReport(history.database, by, (since, until or now), now, max_rows=page.stop, **options).page(page)
