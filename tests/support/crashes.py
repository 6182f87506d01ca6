"""Kills a real agent at random moments, while alerts come and go and silences are made, and counts what is lost."""

import copy
import random
import shutil
import sqlite3
import subprocess
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import urllib3

from tests.nvml_stub.node import StubNode, read_recording
from tests.support.daemons import Daemon
from tests.support.receivers import MockWebhook
from tests.support.system import RECORDINGS, wait_for

QUICK = 'placement.misplaced_after = "1s"\nplacement.clear_after = "0.3s"\nnotify.group_wait = "0.1s"\n'
_DARKNET = 420222
_PASSING_GPUS = (1, 2, 3, 4)


@contextmanager
def darknet_node():
    """Yields the node, and a function that puts darknet's stray context on exactly the GPUs given. At first: 0."""
    header, (frame, *_) = read_recording(RECORDINGS / "placement/darknet.jsonl.gz")
    stray = next(a for a in frame["gpus"][0]["allocations"] if a["pid"] == _DARKNET)
    frame["gpus"][0]["allocations"].remove(stray)
    frame["gpus"][0]["memory_used"] -= stray["memory_used"]
    frame["gpus"][0]["memory_free"] += stray["memory_used"]

    def stray_on(*indices):
        shown = copy.deepcopy(frame)
        for gpu in (shown["gpus"][index] for index in indices):
            gpu["allocations"].append(stray)
            gpu["memory_used"] += stray["memory_used"]
            gpu["memory_free"] -= stray["memory_used"]
        node.show(shown)

    with StubNode(header, [frame]) as node:
        stray_on(0)
        yield node, stray_on


def crash_repeatedly(folder, kills, seed=0):
    """Returns how much was done, and the faults, which should all be zero."""
    chance, faults = random.Random(seed), Counter()
    alerts, silences = {}, set()  # all that the agent has shown or confirmed
    with darknet_node() as (node, stray_on), MockWebhook() as hook:
        env = node.env | {"GPUWATCH_WEBHOOK_URL": hook.url}
        with Daemon("agent", folder, "--interval", "0.1", env=env, config=QUICK) as agent:
            (lasting,) = wait_for(lambda: agent.alerts("stray_context"))
            for kill in range(1, kills + 1):
                if kill % 5:
                    _use_until_killed(agent, stray_on, chance, alerts, silences)
                else:
                    _kill_while_starting(agent, chance)
                faults["databases damaged"] += _damaged(agent.data_dir)
                if (kill + 1) % 5 or kill == kills:  # every fifth start is itself cut short
                    agent.start()
                    faults.update(_losses(agent, lasting, alerts, silences))
            _resolve_everything(agent, stray_on)
            final = _all(agent, "alerts")
            faults["damage found by the agent"] += len(list(agent.data_dir.glob("*.corrupt-*")))
    received = Counter((alert["id"], alert["state"]) for message in hook.messages for alert in message.json["alerts"])
    worth_sending = [a for a in final.values() if a["severity"] != "info" and a["time"] - a["started_at"] >= 0.1]
    faults["alerts never delivered"] = sum((alert["id"], "resolved") not in received for alert in worth_sending)
    faults["alerts delivered and then lost"] = len({alert_id for alert_id, _ in received} - final.keys())
    messages = [tuple((alert["id"], alert["state"]) for alert in message.json["alerts"]) for message in hook.messages]
    repeats = sum(
        any(set(items) & set(earlier) for earlier in messages[:index]) for index, items in enumerate(messages)
    )
    done = {"alerts": len(final), "silences": len(silences), "messages": len(messages), "messages repeated": repeats}
    return done, +faults


def _use_until_killed(agent, stray_on, chance, alerts, silences):
    _see_all_again(agent, stray_on)
    killer = threading.Timer(chance.uniform(0.05, 4), agent.process.kill)
    killer.start()
    with suppress(urllib3.exceptions.HTTPError):
        for _ in range(1000):
            # A context stays until it has an alert, and stays away until that has resolved.
            firing = {gpu for alert in agent.alerts("stray_context") for gpu in alert["gpus"]}
            stray_on(0, *(gpu for gpu in _PASSING_GPUS if gpu not in firing))
            body = {"job": f"none-{len(silences)}", "duration": "10s", "reason": "A crash test"}
            silences.add(agent.post("/api/v1/silences", body)["id"])
            alerts.update((alert["id"], alert) for alert in agent.alerts())
            time.sleep(0.1)
    killer.join()
    agent.kill()


def _kill_while_starting(agent, chance):
    command = [*agent.command, "agent", "--listen", f"127.0.0.1:{agent.port}", *agent.arguments]
    with subprocess.Popen(command, env=agent.env, stderr=subprocess.DEVNULL) as process:
        time.sleep(chance.uniform(0.2, 1.5))
        process.kill()


def _see_all_again(agent, stray_on):
    """An alert whose timers a crash took takes a minute to clear, unless it is seen again first."""
    stray_on(0, *_PASSING_GPUS)
    shown = time.time()
    wait_for(lambda: sum(alert["observed_at"] > shown for alert in agent.alerts("stray_context")) > len(_PASSING_GPUS))


def _resolve_everything(agent, stray_on):
    _see_all_again(agent, stray_on)
    stray_on()
    wait_for(lambda: not agent.alerts("stray_context"))
    wait_for(lambda: not agent.json("/api/v1/notifications")["destinations"][0]["queued"])


def _damaged(data_dir):
    """Checks copies, so that recovering from the crash is left to the agent."""
    damaged = 0
    with tempfile.TemporaryDirectory() as copies:
        for path in data_dir.glob("*.db*"):
            shutil.copy(path, copies)
        for name in ("alerts.db", "history.db"):
            with closing(sqlite3.connect(f"file:{Path(copies) / name}?mode=rw", uri=True)) as db:
                damaged += db.execute("pragma integrity_check").fetchall() != [("ok",)]
    return damaged


def _losses(agent, lasting, alerts, silences):
    kept = _all(agent, "alerts")
    return {
        "alerts lost": sum(id_ not in kept or kept[id_]["revision"] < a["revision"] for id_, a in alerts.items()),
        "silences lost": len(silences - _all(agent, "silences").keys()),
        "ids changed": [a["id"] for a in kept.values() if a["kind"] == "stray_context" and a["gpus"] == [0]]
        != [lasting["id"]],
    }


def _all(agent, name):
    pages = [agent.json(f"/api/v1/{name}", state="all", limit=1000)]
    while cursor := pages[-1]["next"]:
        pages.append(agent.json(f"/api/v1/{name}", state="all", limit=1000, cursor=cursor))
    return {item["id"]: item for page in pages for item in page[name]}
