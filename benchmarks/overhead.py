"""The whole agent beside nvitop-exporter, in one run, on the NVML stub with a real card's call costs.

python -m benchmarks.overhead [peer|hub|changing|scale|churn]

`peer` measures a lone agent, and `hub` one that pushes to a hub, both with constant readings. `changing` is `peer`
with readings and memory that change at every sample. Each takes 3 minutes, and all five about 18.
The peer is installed into .venv-peer, since it pins its own NVML binding.
"""

import compileall
import gzip
import http.client
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.collection import GPUS, busy_node
from benchmarks.measuring import cpu_seconds, family_of, memory_mib, misses, show
from gpuwatch.text import GIB, MIB
from tests.collect import sysfs
from tests.collect.support import HEADER, frame, gpu, held
from tests.nvml_stub import build
from tests.nvml_stub.node import StubNode
from tests.support.daemons import Daemon
from tests.support.mail import MailServer
from tests.support.receivers import MockWebhook
from tests.support.system import ROOT, free_port, wait_for

PEER = "nvitop-exporter==1.7.2"
PROCESSES, SCRAPE_SECONDS = 32, 5
# A new process's files are read more often in its first 40 s.
WARM_UP_SCRAPES, SCRAPES = 9, 24
SHORT_LIVED, BATCH = 100_000, 200
GPUWATCH = Path(sys.executable).with_name("gpuwatch")
MAX_CPU_RATIO, MAX_PSS_MIB = 0.45, 52


class Cost(NamedTuple):
    cpu: float  # percent of a core
    cpu_of_children: float
    scrape: float  # milliseconds, the median
    pss: float
    rss: float
    anonymous: float  # unlike PSS, this does not fall when other programs run the same Python
    series: int


def scrape(port: int) -> tuple[float, bytes]:
    """As Prometheus asks, but on a new connection."""
    start = time.perf_counter()
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request("GET", "/metrics", headers={"Accept-Encoding": "gzip"})
    response = connection.getresponse()
    body = response.read()
    seconds = time.perf_counter() - start
    connection.close()
    assert response.status == 200
    return seconds * 1000, gzip.decompress(body) if response.headers["Content-Encoding"] else body


def costs_of(servers: list[tuple[int, int]]) -> list[Cost]:
    """Takes each server's pid and port, and scrapes them in turn."""
    start, times, pages = time.monotonic(), [[] for _ in servers], [b""] * len(servers)
    for round_number in range(WARM_UP_SCRAPES + SCRAPES):
        if round_number == WARM_UP_SCRAPES:
            began = time.monotonic()
            before = {member: cpu_seconds(member) for pid, _ in servers for member in family_of(pid)}
        for place, (_, port) in enumerate(servers):
            milliseconds, pages[place] = scrape(port)
            times[place].append(milliseconds)
            time.sleep(max(start + (round_number + (place + 1) / len(servers)) * SCRAPE_SECONDS - time.monotonic(), 0))
    costs = []
    for (pid, _), taken, page in zip(servers, times, pages, strict=True):
        members = family_of(pid)
        shares = [(cpu_seconds(member) - before[member]) / (time.monotonic() - began) * 100 for member in members]
        sizes = (sum(memory_mib(member, kind) for member in members) for kind in ("Pss", "Rss", "Anonymous"))
        series = sum(not line.startswith(b"#") for line in page.splitlines())
        costs.append(Cost(sum(shares), sum(shares[1:]), statistics.median(taken[WARM_UP_SCRAPES:]), *sizes, series))
    return costs


@contextmanager
def running_agent(node: StubNode, *arguments: str, env: dict[str, str] | None = None) -> Iterator[Daemon]:
    """With what is on by default: detectors, storage, jobs' logs and their use of the host."""
    env = node.env | (env or {})
    with tempfile.TemporaryDirectory() as folder, Daemon("agent", Path(folder), *arguments, env=env) as agent:
        yield agent.wait_ready()
        assert agent.metric("gpuwatch_detector_failures_total") == []


def peer_program(name: str) -> Path:
    program = ROOT / ".venv-peer/bin" / name
    if not program.exists():
        subprocess.run([sys.executable, "-m", "venv", program.parents[1]], check=True)
        subprocess.run([program.with_name("pip"), "install", "--quiet", PEER], check=True)
    return program


@contextmanager
def running_peer(node: StubNode) -> Iterator[tuple[int, int]]:
    program, port = peer_program("nvitop-exporter"), free_port()
    command = [program, "--hostname", "node", "--bind-address", "127.0.0.1", "--port", str(port), "--interval", "2"]

    def has_processes() -> bool:
        with suppress(OSError):
            return b"process_gpu_memory_MiB{" in scrape(port)[1]
        return False

    with subprocess.Popen(command, env=node.env, stderr=subprocess.DEVNULL) as peer:
        try:
            wait_for(has_processes)
            yield peer.pid, port
        finally:
            peer.kill()


def command_milliseconds(*arguments: str, status: int = 0) -> float:
    times = []
    for _ in range(11):
        start = time.perf_counter()
        assert subprocess.run([GPUWATCH, *arguments], stdout=subprocess.DEVNULL).returncode == status
        times.append((time.perf_counter() - start) * 1000)
    return statistics.median(times)


def linked_gpus(**first_gpu: object) -> dict[str, Any]:
    shown = busy_node(PROCESSES)
    for card in shown["gpus"]:
        card |= {"nvlinks_up": 18, "fabric_state": 3, "serial": f"165{card['index']:010}"}
    shown["gpus"][0] |= first_gpu
    return shown


@contextmanager
def full_node() -> Iterator[tuple[StubNode, dict[str, str]]]:
    """A busy node whose jobs have logs, with NVLinks and InfiniBand ports. Also gives the agent's settings for it."""
    with StubNode(HEADER, [linked_gpus()], costs=True, logs=True) as node:
        for index in range(GPUS):
            sysfs.port(node.folder / "sys", f"mlx5_{index}")
        yield node, {"GPUWATCH_COLLECT_SYSFS": str(node.folder / "sys")}


@contextmanager
def receivers(node: StubNode) -> Iterator[tuple[dict[str, str], Callable[[], None]]]:
    """The settings for Slack and e-mail, and a function that has both used, since their code is loaded only then."""
    with MockWebhook() as slack, MailServer() as mail:

        def raise_an_alert() -> None:
            node.show(linked_gpus(xids=[48]))
            wait_for(lambda: slack.requests and mail.mails, 120, "a Slack message and a mail")

        variables = mail.variables | {"GPUWATCH_EMAIL_SKIP_USERS": "nobody", "GPUWATCH_SLACK_WEBHOOK": slack.url}
        yield variables, raise_an_alert


def compare(agent: Daemon, peer: tuple[int, int], name: str, max_cpu_ratio: float | None = MAX_CPU_RATIO) -> None:
    ours, theirs = costs_of([(agent.process.pid, agent.port), peer])
    for each, cost in (("nvitop-exporter", theirs), (name, ours)):
        show(f"{each}: CPU", cost.cpu, "% of a core")
        show(f"{each}: median scrape, of {cost.series} series", cost.scrape, "ms")
        show(f"{each}: PSS, all its processes", cost.pss, "MiB", MAX_PSS_MIB if cost is ours else None)
        show(f"{each}: RSS, all its processes", cost.rss, "MiB")
        show(f"{each}: anonymous memory, all its processes", cost.anonymous, "MiB")
    show(f"{name}: its CPU in the NVML child", 100 * ours.cpu_of_children / ours.cpu, "%")
    show("CPU against the peer's", ours.cpu / theirs.cpu, "x", max_cpu_ratio)
    show("scrape time against the peer's", ours.scrape / theirs.scrape, "x", 0.3)


def measure_with_hub() -> None:
    """The hub sends the notifications, as in a cluster. Its own cost is not counted."""
    with (
        full_node() as (node, settings),
        receivers(node) as (outputs, raise_an_alert),
        tempfile.TemporaryDirectory() as folder,
        Daemon("hub", Path(folder), env=outputs) as hub,
        running_peer(node) as peer,
        running_agent(node, "--hub", hub.url, env=settings | {"GPUWATCH_INGEST_TOKEN": hub.ingest_token}) as agent,
    ):
        raise_an_alert()
        compare(agent, peer, "gpuwatch with a hub")
        assert agent.metric("gpuwatch_hub_connected") == [1]


@contextmanager
def lone_agent() -> Iterator[tuple[StubNode, Daemon, tuple[int, int]]]:
    """The node, an agent that has sent its own notifications, and the peer's pid and port."""
    with (
        full_node() as (node, settings),
        receivers(node) as (outputs, raise_an_alert),
        running_peer(node) as peer,
        running_agent(node, env=settings | outputs) as agent,
    ):
        raise_an_alert()
        yield node, agent, peer


def measure_beside_peer() -> None:
    with lone_agent() as (_, agent, peer):
        compare(agent, peer, "gpuwatch")
        show("gpuwatch status", command_milliseconds("status"), "ms", 300)
        show("gpuwatch check", command_milliseconds("check", status=1), "ms", 300)  # the Xid drains the node
        show("gpuwatch --help", command_milliseconds("--help"), "ms", 300)


def change_readings(node: StubNode, stop: threading.Event) -> None:
    chance = random.Random(0)
    while not stop.wait(1):
        shown = linked_gpus()
        for card in shown["gpus"]:
            card |= {name: chance.randint(50, 75) for name in ("utilization", "sm_activity", "temperature_celsius")}
            card["power_watts"] = chance.uniform(350, 450)
            for allocation in card["allocations"]:
                more = chance.randrange(32) * 2 * MIB
                allocation |= {"memory_used": GIB + more, "sm_utilization": chance.randint(10, 25)}
                card["memory_used"] += more
                card["memory_free"] -= more
        node.show(shown)


def measure_changing() -> None:
    """The worst case: a training job's memory is constant once its allocator has warmed up."""
    with lone_agent() as (node, agent, peer), ThreadPoolExecutor(1) as pool:
        changing = pool.submit(change_readings, node, stop := threading.Event())
        try:
            compare(agent, peer, "gpuwatch", max_cpu_ratio=None)
        finally:
            stop.set()
        changing.result()


def measure_scale() -> None:
    with (
        StubNode(HEADER, [busy_node(PROCESSES)], costs=True) as few,
        StubNode(HEADER, [busy_node(10 * PROCESSES)], costs=True) as many,
        running_agent(few) as small,
        running_agent(many) as large,
    ):
        base, tenfold = costs_of([(agent.process.pid, agent.port) for agent in (small, large)])
    show(f"CPU with {10 * PROCESSES} processes", tenfold.cpu, "% of a core")
    show("CPU for ten times the processes", tenfold.cpu / base.cpu, "x", 10)


def measure_churn() -> None:
    """Real processes, each of which the agent sees before it is replaced."""
    program, sizes = build.compiled("sleeper.c", "-static"), {"Pss": [], "Anonymous": []}
    with StubNode(HEADER, [busy_node(0)]) as node, running_agent(node, "--interval", "0.1") as agent:
        for batch in range(SHORT_LIVED // BATCH):
            pids = [os.posix_spawn(program, [f"trial-{batch}", str(number)], {}) for number in range(BATCH)]
            try:
                node.show(frame(*(gpu(index, *map(held, pids[index::GPUS])) for index in range(GPUS))))
                wait_for(lambda batch=batch: agent.json("/api/v1/nodes", q=f"trial-{batch}")["nodes"])
                if batch % 10 == 9:
                    scrape(agent.port)
                    for kind, readings in sizes.items():
                        readings.append(sum(memory_mib(member, kind) for member in family_of(agent.process.pid)))
            finally:
                for pid in pids:
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
    # PSS also moves as other programs map and drop the same libraries. Anonymous memory is the agent's alone.
    for name, readings, most in (("PSS", sizes["Pss"], 70), ("anonymous memory", sizes["Anonymous"], None)):
        fifth = len(readings) // 5
        early, late = statistics.median(readings[fifth : 2 * fifth]), statistics.median(readings[-fifth:])
        show(f"{name} after {SHORT_LIVED:,} short-lived processes", late, "MiB", most)
        show("its growth since process 30,000", late - early, "MiB", 2)


PARTS = {
    "peer": measure_beside_peer,
    "hub": measure_with_hub,
    "changing": measure_changing,
    "scale": measure_scale,
    "churn": measure_churn,
}

if __name__ == "__main__":
    if set(sys.argv[1:]) - PARTS.keys():
        sys.exit(__doc__)
    compileall.compile_dir(ROOT / "gpuwatch", quiet=1)  # as pip does; compiling at the start would add to the heap
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
    sys.exit(1 if misses else 0)
