"""`kernel_fault`: an Xid that a program brought on itself, such as an illegal memory access."""

from msgspec import Struct

from gpuwatch.detect.base import Detector, explicit_subject
from gpuwatch.detect.health.card_record import MAX_MESSAGE_CHARS
from gpuwatch.detect.lookups import name_of
from gpuwatch.knowledge.xids import recovery_request, xid
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.evaluation import Condition, Evaluation
from gpuwatch.model.finding import Finding
from gpuwatch.model.gpu import Gpu
from gpuwatch.model.job import Job
from gpuwatch.text import counted, shortened

# The program is usually dead by now, so the alert only has to stay long enough to be seen.
_SHOWN_SECONDS = 600
# A failing card takes its programs down with it, and their Xids are then not their fault.
_AFTER_CARD_FAULT_SECONDS = 60
# The driver asks for a reset a moment after the Xid that made it necessary, so that one is not their fault either.
_BEFORE_CARD_FAULT_SECONDS = 5
_MAX_EPISODES_PER_GPU = 8
_SUSPECT_CARD_MIN_USERS = 3  # this many users' programs seldom fail on one GPU by coincidence


class _Culprit(Struct, frozen=True):
    name: str = "A program"
    pids: tuple[int, ...] = ()
    user: str | None = None
    job: Job | None = None
    message: str | None = None
    logged: bool = False  # True if the kernel log names it, False if it was merely the GPU's only job


class _FaultEpisode(Struct):
    """One user's faults on one GPU. A crash loop is a new job each time, and still one problem."""

    culprit: _Culprit
    job: Job | None  # the first fault's job, kept so that the alert's identity does not change
    last_at: float = 0
    counts: dict[int, int] = {}
    code: int | None = None  # the latest culprit's first Xid; those after it are usually its consequences


class _GpuFaults(Struct):
    episodes: list[_FaultEpisode] = []
    # Codes wait one sample when the culprit is unclear, since the kernel log's line may come after NVML's event.
    waiting: list[int] = []
    failed_at: float | None = None


class _State(Struct):
    cards: dict[str, _GpuFaults] = {}


class KernelFault(Detector[_State]):
    name = "kernel_fault"
    kinds = ("kernel_fault",)
    state_type = _State
    # The last two snapshots, since the culprit has often exited before its Xid is read. They are too large to save.
    _earlier: tuple[AttributedSnapshot, ...] = ()

    def observe(self, attributed: AttributedSnapshot) -> Evaluation:
        evaluation, now, cards = Evaluation(), attributed.moment.now, self.state.cards
        for gpu in attributed.snapshot.gpus:
            if gpu.xids or gpu.uuid in cards:
                card = cards.setdefault(gpu.uuid, _GpuFaults())
                self._take_events(attributed, gpu, card)
                evaluation.conditions += [Condition(_finding(gpu, e, card), clear_after=0) for e in card.episodes]
        for uuid, card in list(cards.items()):
            card.episodes = [episode for episode in card.episodes if now - episode.last_at < _SHOWN_SECONDS]
            if card.failed_at is not None and now - card.failed_at > _AFTER_CARD_FAULT_SECONDS:
                card.failed_at = None
            if card == _GpuFaults():
                del cards[uuid]
        self._earlier = (attributed, *self._earlier[:1])
        return evaluation

    def _take_events(self, attributed: AttributedSnapshot, gpu: Gpu, card: _GpuFaults) -> None:
        events = [xid(code) for code in gpu.xids if code not in self.settings.health.ignore_xids]
        logged = [xid(d.code, d.message) for d in gpu.xid_details if d.code not in self.settings.health.ignore_xids]
        signs = filter(None, [*events, *logged, recovery_request(gpu.recovery_action)])
        if any(sign.blame == "card" and sign.severity != "info" for sign in signs):
            now = card.failed_at = attributed.moment.now
            card.episodes = [e for e in card.episodes if now - e.last_at > _BEFORE_CARD_FAULT_SECONDS]
        waited, card.waiting = card.waiting, []
        codes = waited + [event.code for event in events if event.blame in ("program", "either")]
        if not codes or card.failed_at is not None:
            return
        culprit = _logged_culprit(gpu, [attributed, *self._earlier]) or _only_job(
            gpu.uuid, [*self._earlier, attributed]
        )
        if culprit is None and not waited:
            card.waiting = codes
            return
        culprit = culprit or _Culprit()
        episode = next((e for e in card.episodes if e.culprit.user == culprit.user or e.job == culprit.job), None)
        if episode is None:
            episode = _FaultEpisode(culprit, culprit.job)
            card.episodes = [*card.episodes, episode][-_MAX_EPISODES_PER_GPU:]
        if episode.code is None or (culprit.pids and set(culprit.pids).isdisjoint(episode.culprit.pids)):
            episode.code = codes[0]
        episode.culprit, episode.last_at = culprit, attributed.moment.now
        for code in codes:
            episode.counts[code] = episode.counts.get(code, 0) + 1


def _logged_culprit(gpu: Gpu, snapshots: list[AttributedSnapshot]) -> _Culprit | None:
    for detail in gpu.xid_details:
        if detail.pid is None or xid(detail.code).blame not in ("program", "either"):
            continue
        for attributed in snapshots:
            if owner := attributed.owners.get(detail.pid):
                return _Culprit(
                    name_of(attributed, detail.pid), (detail.pid,), owner.user, owner.job, detail.message, True
                )
        name = f"{detail.process_name or 'A program'} (pid {detail.pid})"
        return _Culprit(name, (detail.pid,), message=detail.message, logged=True)
    return None


def _only_job(uuid: str, snapshots: list[AttributedSnapshot]) -> _Culprit | None:
    seen = {
        allocation.pid: attributed
        for attributed in snapshots
        for gpu in attributed.snapshot.gpus
        if gpu.uuid == uuid
        for allocation in gpu.allocations or ()
        if not attributed.owners[allocation.pid].system
    }
    if len({attributed.owners[pid].job for pid, attributed in seen.items()}) != 1:
        return None
    pid, attributed = next(iter(seen.items()))
    return _Culprit(
        name_of(attributed, pid), tuple(sorted(seen)), attributed.owners[pid].user, attributed.owners[pid].job
    )


def _finding(gpu: Gpu, episode: _FaultEpisode, card: _GpuFaults) -> Finding:
    culprit, first = episode.culprit, xid(episode.code or next(iter(episode.counts)))
    evidence = [f"Xid {code}, {counted(count, 'time')}: {xid(code).meaning}." for code, count in episode.counts.items()]
    if culprit.message:
        evidence.append(f"The kernel log says: {shortened(culprit.message, MAX_MESSAGE_CHARS)}")
    if not culprit.logged:
        known = "this was the only job seen on the GPU" if culprit.pids else "so the owner is unknown"
        evidence.append(f"The event names no process; {known}.")
    if len(card.episodes) >= _SUSPECT_CARD_MIN_USERS:
        evidence.append(f"Programs of {len(card.episodes)} users have just failed on this GPU, so suspect the card.")
    return Finding(
        kind="kernel_fault",
        severity="warning",
        confidence=first.confidence if culprit.logged else "medium",
        **explicit_subject([gpu], culprit.pids, culprit.user, episode.job),
        summary=f"{culprit.name} hit Xid {first.code} on GPU {gpu.index}: {first.meaning}.",
        evidence=tuple(evidence),
        fix=first.action(gpu.index),
    )
