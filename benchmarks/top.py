"""`gpuwatch top` beside nvitop, each in a pseudo-terminal, on the NVML stand-in with a real card's call costs.

python -m benchmarks.top

It takes about 2 minutes. No agent runs, so `top` samples and runs the detectors itself.
"""

import statistics
import sys
import time

from benchmarks.collection import busy_node
from benchmarks.measuring import cpu_seconds, family_of, misses, show
from benchmarks.overhead import GPUWATCH, PROCESSES, peer_program
from tests.collect.support import HEADER
from tests.nvml_stub.node import StubNode
from tests.support.system import free_port
from tests.support.terminal import Terminal

COLUMNS, ROWS = 140, 70  # both programs then show all 8 GPUs and 32 processes
STARTS, WARM_UP_SECONDS, MEASURED_SECONDS = 5, 15, 60


def seconds_to_draw(command: list, env: dict[str, str], pid: int) -> float:
    """The median time from the start until a process's row is on the screen."""
    times = []
    for _ in range(STARTS):
        start = time.perf_counter()
        with Terminal(command, env, COLUMNS, ROWS) as terminal:
            terminal.wait_for(str(pid))
            times.append(time.perf_counter() - start)
            terminal.press("q")
            terminal.wait_for_exit()
    return statistics.median(times)


def run_for(terminals: list[Terminal], seconds: float) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        for terminal in terminals:
            terminal.read(0.02)


def main() -> None:
    commands = {"gpuwatch top": [GPUWATCH, "top"], "nvitop": [peer_program("nvitop"), "--monitor"]}
    with StubNode(HEADER, [frame := busy_node(PROCESSES)], costs=True) as node:
        env = node.env | {"GPUWATCH_LISTEN": f"127.0.0.1:{free_port()}"}
        pid = node.pids[frame["gpus"][0]["allocations"][0]["pid"]]
        for name, command in commands.items():
            show(f"{name}: first full screen", seconds_to_draw(command, env, pid), "s", 1 if name != "nvitop" else None)
        ours, theirs = (Terminal(command, env, COLUMNS, ROWS) for command in commands.values())
        with ours, theirs:
            run_for([ours, theirs], WARM_UP_SECONDS)
            families = [family_of(terminal.process.pid) for terminal in (ours, theirs)]
            before = [sum(map(cpu_seconds, family)) for family in families]
            run_for([ours, theirs], MEASURED_SECONDS)
            used = [sum(map(cpu_seconds, family)) - start for family, start in zip(families, before, strict=True)]
    for name, seconds in zip(commands, used, strict=True):
        show(f"{name}: CPU, all its processes", 100 * seconds / MEASURED_SECONDS, "% of a core")
    show("CPU against nvitop's", used[0] / used[1], "x", 1)


if __name__ == "__main__":
    main()
    sys.exit(1 if misses else 0)
