"""Settings for the leases of gpuwatch run."""

from typing import Annotated

from gpuwatch.config.values import AgentSection, about


class LeaseSettings(AgentSection, frozen=True, kw_only=True):
    """Where leases are kept."""

    dir: Annotated[
        str | None,
        about(
            "A folder that every user may write to, the same for the agent and for all users of `gpuwatch run`."
            " The default is /run/lock if that is open to all, and otherwise /dev/shm."
        ),
    ] = None

    def __post_init__(self) -> None:
        if self.dir is not None and (not self.dir.startswith("/") or "\0" in self.dir):
            raise ValueError("dir must be an absolute path, so that every user finds the same folder")
