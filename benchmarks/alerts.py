"""What the alert manager costs on a hub of 1,000 nodes with 2,000 firing alerts and 50,000 past ones.

Then what a silence costs when there are 8,000 firing alerts and 999 other silences.
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from msgspec import structs

from benchmarks.measuring import misses, show
from gpuwatch.alerts.search import Search
from gpuwatch.alerts.silences import Silence
from gpuwatch.notify.manager import AlertManager
from tests.support.alerts import make_alert, resolved, settings_from
from tests.support.receivers import MockWebhook

NODES, FIRING_ON_EACH, PAST_ON_EACH = 1000, 2, 50
SECONDS = 10


def cpu_milliseconds(work, times=1):
    started = time.thread_time()
    for _ in range(times):
        work()
    return 1000 * (time.thread_time() - started) / times


def percent_of_a_core(each_tenth_of_a_second):
    started = time.process_time()
    for step in range(10 * SECONDS):
        each_tenth_of_a_second(step)
        time.sleep(0.1)
    return 100 * (time.process_time() - started) / SECONDS


def measure(folder, slack):
    manager = AlertManager(settings_from(folder), folder)
    firing = {}
    for node in (f"node{number}" for number in range(NODES)):
        past = [
            make_alert(node=node, job=f"{node}-p{n}", started_at=time.time() - 3600 * n) for n in range(PAST_ON_EACH)
        ]
        firing[node] = [make_alert(node=node, job=f"{node}-{n}") for n in range(FIRING_ON_EACH)]
        manager.update(node, [*map(resolved, past), *firing[node]])
    manager.reconfigure(settings_from(folder, slack__webhook=slack.url, notify__group_wait="1s"))
    manager.start()
    slack.wait_for(1)
    time.sleep(2)
    show("sent to Slack for 2,000 alerts at once", len(slack.messages), "messages", 1)
    unchanged = cpu_milliseconds(lambda: manager.update("node7", [], firing["node7"]), 10_000)
    show("update with no change", 1000 * unchanged, "microseconds", 20)
    show("first page of firing alerts", cpu_milliseconds(lambda: manager.search(Search()), 10), "ms", 50)
    show("first page of past alerts", cpu_milliseconds(lambda: manager.search(Search(), "resolved"), 10), "ms", 50)
    missing = Search(text="no such words")
    show("search through all past alerts", cpu_milliseconds(lambda: manager.search(missing, "all"), 3), "ms", 300)
    started = time.process_time()
    time.sleep(SECONDS)
    show("idle, with the mock Slack", 100 * (time.process_time() - started) / SECONDS, "% of a core", 0.5)
    busy = percent_of_a_core(
        lambda step: manager.update(f"node{step}", [make_alert(node=f"node{step}", job=f"n{step}")])
    )
    show("ten new alerts a second", busy, "% of a core", 10)
    started = time.monotonic()
    manager.stop()
    show("stop", time.monotonic() - started, "s", 2)
    show("alerts.db", (folder / "alerts.db").stat().st_size / (NODES * PAST_ON_EACH), "bytes an alert", 3000)


def measure_silences(folder, slack):
    """The manager's threads are not started, so all of the work is in this thread's CPU time."""
    now = time.time()
    settings = settings_from(folder, slack__webhook=slack.url)
    manager = AlertManager(settings, folder, lambda: now)
    for n in range(NODES):
        alerts = [make_alert(node=f"node{n}", gpu=gpu, job=f"{n}-{gpu}", users=(f"user{n}",)) for gpu in range(8)]
        manager.update(f"node{n}", alerts)

    def silence(name, seconds=86400, **fields):
        return Silence(id=name, reason="", author="", created_at=now, expires_at=now + seconds, **fields)

    for n in range(999):
        # Few of them match, which is the worst case: an alert that none covers has to be tried on all.
        sorts = [{"node": f"rack{n}-*"}, {"node": f"gpu[{n}-{n + 9}]"}, {"job": f"sweep{n}*"}, {"user": f"user{n}"}]
        manager.put_silence(silence(str(n), **sorts[n % 4]))
    for what, fields in {"one node": {"node": "node8"}, "every alert": {"node": "*"}}.items():
        added, expiring = silence(what, **fields), silence(f"{what}, briefly", 1, **fields)
        for verb, change in {"add": added, "end": structs.replace(added, ended_at=now)}.items():
            show(f"{verb} a silence of {what}", cpu_milliseconds(partial(manager.put_silence, change)), "ms", 100)
        manager.put_silence(expiring)
        now += 2
        show(f"a silence of {what} expires", cpu_milliseconds(manager._maintain), "ms", 100)
    ingest = cpu_milliseconds(lambda: manager.update("node8", [make_alert(node="node8", job="new")]), 10)
    show("ingest a new alert", ingest, "ms", 10)
    manager.stop()
    show("restart", cpu_milliseconds(lambda: AlertManager(settings, folder)), "ms", 5000)


def main():
    for part in (measure, measure_silences):
        with tempfile.TemporaryDirectory() as folder, MockWebhook() as slack:
            part(Path(folder), slack)
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
