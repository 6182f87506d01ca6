"""Why the command failed, from its error output and from what only the launcher knows."""

import logging
import signal
from collections.abc import Sequence

from msgspec.structs import replace

from gpuwatch.collect.logs.oom_counters import node_counter, read_oom_kills
from gpuwatch.errors import UserError
from gpuwatch.launch.grants import Leasable
from gpuwatch.launch.summary import describe_numbers
from gpuwatch.launch.watch import Observations
from gpuwatch.model.finding import Finding
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.text import counted

log = logging.getLogger(__name__)


def explain_failure(
    status: int, output: str, slots: Sequence[Leasable], seen: Observations, kills_before: int | None
) -> list[Finding]:
    """Never raises: the command's status must get through whatever happens here."""
    lines = [output.replace("\0", "").rstrip("\n")]
    # The signal is added in a shell's words. `explain` takes "Killed" for a lack of RAM, so that word is left out
    # when the kernel's count shows that it killed nothing.
    ram_sufficed = kills_before is not None and read_oom_kills(node_counter()) == kills_before
    if status < 0 and not (status == -signal.SIGKILL and ram_sufficed):
        lines.append(signal.strsignal(-status) or "")
    try:
        from gpuwatch.explain.diagnose import explain_text  # slow to load, and seldom needed

        causes = explain_text("\n".join(lines), _own_gpus_only(slots, seen), list(seen.pids))
    except UserError:  # the output was not text
        return []
    except Exception:
        log.exception("the failure could not be explained")
        return []
    own_fix = (
        f"It was given {counted(len(slots), 'GPU')}, which it must call {describe_numbers(slots)}."
        " For more, use `gpuwatch run --gpus N`."
    )
    return [replace(cause, fix=own_fix) if cause.kind == "invalid_ordinal" else cause for cause in causes]


def _own_gpus_only(slots: Sequence[Leasable], seen: Observations) -> Snapshot:
    """Leaves out the GPUs that cannot have caused the failure. The leased ones come first, in CUDA's order."""
    leased = {slot.gpu.uuid for slot in slots}
    visited = {gpu.uuid for gpu in seen.last_active.gpus for a in gpu.allocations or () if a.pid in seen.pids}
    gpus = [gpu for gpu in seen.last_active.gpus if gpu.uuid in leased | visited]
    return replace(seen.last_active, gpus=tuple(sorted(gpus, key=lambda gpu: gpu.uuid not in leased)))
