"""What 50 open dashboards cost a real hub of 1,000 nodes, in a storm of 8,000 alerts that keep changing.

python -m benchmarks.storm

Chromium opens each kind of page, and the requests that it makes in 30 s are recorded. Then 50 readers repeat them at
that pace, each under their own name and with `server.private_commands` on. The cost is the hub's CPU with the
readers, less its CPU in the same storm without them. It takes 3 minutes.
"""

import gzip
import http.client
import random
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path

import msgspec
from msgspec.structs import replace

from benchmarks.history_fill import GPUS, fill_history
from benchmarks.hub import PUSH_SECONDS, full_report
from benchmarks.measuring import cpu_seconds, misses, show
from gpuwatch.alerts.lifecycle import resolve_alert
from gpuwatch.collect.recordings import read_recording
from gpuwatch.config.settings import Settings
from gpuwatch.model.batch import INGEST_PATH, Batch, Sender, SpoolRecord
from gpuwatch.model.finding import Alert
from gpuwatch.pipeline.node import Pipeline
from tests.support.browser import chromium, tab
from tests.support.daemons import Daemon
from tests.support.system import RECORDINGS

NODES = [f"node-{number:04}" for number in range(1000)]
USERS, SECONDS = 500, 30
# One push in this many resolves an alert and fires another, so ten alerts change each second.
PUSHES_PER_CHANGE = 20
# How many readers have each page open. Each reader puts their own node and user in place of the recorded ones.
NODE, USER = NODES[0], "owner000"
PAGES = {"": 30, "alerts": 10, f"nodes/{NODE}": 5, f"users/{USER}": 5}
SECRET = "the-proxy-secret-of-the-benchmark"
CONFIG = f"""[server]
private_commands = true
trusted_proxies = ["127.0.0.1"]
user_header = "X-Forwarded-User"
proxy_secret = "{SECRET}"
"""


class Storm:
    """Each node pushes its report and its alerts every 10 s. The block begins once all have done so."""

    def __init__(self, hub: Daemon, names: list[str], alerts_per_node: int) -> None:
        self._hub, self._names, self._done = hub, names, threading.Event()
        snapshots = list(read_recording(RECORDINGS / "placement/darknet.jsonl.gz")[1])[:20]
        *_, step = map(Pipeline("template", Settings()).step, snapshots)
        self._template, report = step.firing[0], full_report()
        self._reports = {}
        for number, name in enumerate(names):
            user = f"owner{number % USERS:03}"
            processes = [replace(p, user=user, job=replace(p.job, id=f"{number}0{p.job.id}")) for p in report.processes]
            self._reports[name] = replace(report, node=name, processes=tuple(processes))
        self._firing = {name: [self._new_alert(name, gpu) for gpu in range(alerts_per_node)] for name in names}
        self._pushes, self._thread = count(), ThreadPoolExecutor(1)

    def __enter__(self) -> "Storm":
        self._push_round()
        self._pushing = self._thread.submit(self._keep_pushing)
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._pushing.result()

    def _new_alert(self, node: str, gpu: int) -> Alert:
        report, now = self._reports[node], time.time()
        process = report.processes[gpu]
        place = {"node": node, "nodes": (node,), "gpus": (gpu,), "gpu_uuids": (report.gpus[gpu].uuid,)}
        owner = {"users": (process.user,), "job": process.job, "pids": (process.pid,)}
        return replace(self._template, id=f"{random.getrandbits(64):016x}", started_at=now, time=now, **place, **owner)

    def _keep_pushing(self) -> None:
        while not self._done.is_set():
            self._push_round()

    def _push_round(self) -> None:
        began, headers = time.monotonic(), {"Authorization": f"Bearer {self._hub.ingest_token}"}
        with closing(http.client.HTTPConnection("127.0.0.1", self._hub.port, timeout=60)) as connection:
            for place, name in enumerate(self._names):
                if self._done.wait(max(began + PUSH_SECONDS * place / len(self._names) - time.monotonic(), 0)):
                    return
                connection.request("POST", INGEST_PATH, gzip.compress(self._batch(name), 1), headers)
                response = connection.getresponse()
                assert response.status == 200 and b'"stored":true' in response.read()

    def _batch(self, name: str) -> bytes:
        now, firing, records = time.time(), self._firing[name], []
        if not next(self._pushes) % PUSHES_PER_CHANGE:
            ended, firing[0] = resolve_alert(firing[0], now), self._new_alert(name, 0)
            records.append(msgspec.Raw(msgspec.msgpack.encode(SpoolRecord(changes=(ended, firing[0])))))
        batch = Batch(
            sender=Sender(node=name, agent_id=name, version=""),
            sent_at=now,
            report=replace(self._reports[name], time=now),
            firing=tuple(replace(alert, observed_at=now) for alert in firing),
            spool_records=tuple(records),
        )
        return msgspec.msgpack.encode(batch)


def as_user(name: str) -> dict[str, str]:
    return {"X-Forwarded-User": name, "X-Gpuwatch-Proxy-Secret": SECRET}


def record_pages(hub: Daemon) -> dict[str, list[tuple[float, str]]]:
    """Each page's requests to the API, with the seconds after its first. What it asks only once is repeated too."""
    asked: dict[str, list[tuple[float, str]]] = {path: [] for path in PAGES}
    with chromium() as browser, ExitStack() as tabs:
        for path, requests in asked.items():
            page = tabs.enter_context(tab(browser, extra_http_headers=as_user(USER)))
            page.on("request", lambda request, to=requests: to.append((time.monotonic(), request.url[len(hub.url) :])))
            page.goto(f"{hub.url}/{path}")
        page.wait_for_timeout((SECONDS + 2) * 1000)
    for path, requests in asked.items():
        calls = [(at, url) for at, url in requests if url.startswith("/api/")]
        asked[path] = [(at - calls[0][0], url) for at, url in calls if at - calls[0][0] < SECONDS]
        assert sum(url.startswith("/api/v1/alerts") for _, url in asked[path]) >= 3, path
    return asked


def read(hub: Daemon, number: int, requests: list[tuple[float, str]], began: float) -> list[float]:
    """Returns the milliseconds that each answer took. Readers are out of step with one another."""
    user, shift, times = f"owner{number:03}", random.Random(number).uniform(0, SECONDS), []
    with closing(http.client.HTTPConnection("127.0.0.1", hub.port, timeout=60)) as connection:
        for at, url in sorted(((at + shift) % SECONDS, url) for at, url in requests):
            time.sleep(max(began + at - time.monotonic(), 0))
            start, own_url = time.monotonic(), url.replace(USER, user).replace(NODE, NODES[number])
            connection.request("GET", own_url, headers=as_user(user) | {"Accept-Encoding": "gzip"})
            response = connection.getresponse()
            assert (response.status, bool(response.read())) == (200, True), (own_url, response.status)
            times.append((time.monotonic() - start) * 1000)
    return times


def percent_of_a_core(hub: Daemon, readers: list[list[tuple[float, str]]]) -> tuple[float, list[float]]:
    began, before = time.monotonic(), cpu_seconds(hub.process.pid)
    with ThreadPoolExecutor(len(readers) or 1) as threads:
        reading = [threads.submit(read, hub, number, requests, began) for number, requests in enumerate(readers)]
        time.sleep(SECONDS)
    times = [taken for each in reading for taken in each.result()]
    return (cpu_seconds(hub.process.pid) - before) / (time.monotonic() - began) * 100, times


def measure(folder: Path) -> None:
    fill_history(folder / "data", NODES[: sum(PAGES.values())], seconds=3600)
    with Daemon("hub", folder, config=CONFIG) as hub, Storm(hub, NODES, alerts_per_node=GPUS):
        pages = record_pages(hub)
        quiet, _ = percent_of_a_core(hub, [])
        watched, times = percent_of_a_core(
            hub, [pages[path] for path, readers in PAGES.items() for _ in range(readers)]
        )
        firing = hub.request("GET", "/api/v1/alerts", headers=as_user(USER)).json()["firing_total"]
    assert firing >= len(NODES) * GPUS
    show(f"the hub's CPU with {firing:,} alerts and no reader", quiet, "% of a core")
    show(
        f"what 50 dashboards add, with {len(times) / SECONDS:.0f} requests a second", watched - quiet, "% of a core", 20
    )
    show("their answers, p95", statistics.quantiles(times, n=20)[-1], "ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        measure(Path(temporary))
    sys.exit(1 if misses else 0)
