"""Why a process ended, and what its GPU looked like just before."""

from msgspec import Struct, structs

from gpuwatch.model.exits import without_log_text
from gpuwatch.model.finding import Finding
from gpuwatch.model.job import Job


class Holder(Struct, frozen=True, kw_only=True):
    pid: int
    name: str
    user: str | None
    job: Job | None
    memory_used: int | None


class PostMortem(Struct, frozen=True, kw_only=True):
    """Only `findings` may hold text from a job's log."""

    id: str
    node: str
    time: float
    gpu: int
    gpu_uuid: str
    victim: Holder
    holders: tuple[Holder, ...]  # everyone on the card just before, the victim included, largest first
    memory_total: int | None
    memory_free: int | None
    likely_cause: str  # of a shortage of GPU memory: growth, neighbour, stray, or else unknown
    summary: str
    evidence: tuple[str, ...]
    alert_ids: tuple[str, ...]  # the alerts that were firing on the card
    confirmed: bool = False  # a log or the kernel shows the cause
    findings: tuple[Finding, ...] = ()  # as `explain` gives them, the cause first; empty unless it is confirmed
    log_withheld: bool = False  # the findings' text was removed, since the caller is neither the owner nor an admin
    rank: int | None = None  # the victim's, in its distributed job
    secondary: bool = False  # the victim seems to have ended because another rank failed
    revision: int = 0  # a later post-mortem of the same failure has the same id and a higher revision

    @property
    def precedence(self) -> tuple[bool, bool, float]:
        """Of the post-mortems of one job's failure, the one with the lowest is that of the rank that failed first."""
        return not self.confirmed, self.secondary, self.time

    def without_log_text(self) -> "PostMortem":
        """What anyone may see. Use it for every reader but the victim's user and admins, and for every channel."""
        return structs.replace(self, findings=without_log_text(self.findings), log_withheld=bool(self.findings))


class PostMortemRecord(Struct, frozen=True):
    postmortem: PostMortem
    recording: bytes  # the GPU's last minutes, gzipped, as `gpuwatch replay` reads them
