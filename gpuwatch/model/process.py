"""What /proc says about one process."""

from msgspec import Struct

ProcessIdentity = tuple[int, float | None]


class Process(Struct, frozen=True, kw_only=True, omit_defaults=True):
    pid: int
    ppid: int | None = None
    start_time: float | None = None  # Unix seconds
    start_ticks: int | None = None  # since boot, so the same whatever the wall clock does
    uid: int | None = None
    user: str | None = None
    groups: tuple[str, ...] | None = None
    state: str | None = None
    cpu_seconds: float | None = None
    resident_bytes: int | None = None  # of host memory
    command: tuple[str, ...] | None = None  # with secrets already redacted
    env: dict[str, str] | None = None  # the allow-listed variables; None if unreadable or wiped
    cgroup: str | None = None  # the path that names its job or container
    libraries: tuple[str, ...] | None = None  # paths of the CUDA and framework libraries that it has mapped

    @property
    def identity(self) -> ProcessIdentity:
        """Pids are reused, so a process is its pid with its start."""
        return self.pid, self.start_time if self.start_ticks is None else self.start_ticks
