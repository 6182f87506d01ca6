"""The alert store and the grouping rules, run on simulated time."""

import math
from typing import NamedTuple

import pytest

from gpuwatch.alerts.grouping import GroupingScheduler, Plan
from gpuwatch.alerts.record import Now
from gpuwatch.alerts.routing import RouteTarget
from gpuwatch.alerts.silences import Silence
from gpuwatch.alerts.store import AlertStore
from tests.support.alerts import settings_from

SLACK = RouteTarget("slack", "slack", is_chat=True)


class Sent(NamedTuple):
    at: float
    event: str
    ids: set


class Simulation:
    """One Slack that takes every message at once. `t` is the seconds since `start`."""

    def __init__(self, settings, start):
        self.start, self.t, self.clock_error = start, 0.0, 0
        self.store, self.scheduler, self.sent = AlertStore(settings.notify), GroupingScheduler(self.now), []
        self.store.configure(settings.notify, [SLACK], self.now)

    @property
    def now(self):
        return Now(self.start + self.t + self.clock_error, self.t)

    def take(self, *alerts):
        for alert in alerts:
            self.store.apply(None if alert.source == "hub" else alert.node, [alert], None, {}, self.now)

    def restart(self, after):
        self.t += after
        self.scheduler = GroupingScheduler(self.now)

    def silence(self, seconds, **fields):
        times = {"created_at": self.now.wall, "expires_at": self.now.wall + seconds}
        self.store.put_silence(
            Silence(id=f"s{len(self.store.silences)}", reason="", author="", **times, **fields), self.now
        )

    def run_until(self, end):
        while True:
            next_expiry = self.store.expire(self.now)
            entries = [(record, record.deliveries["slack"]) for record in self.store.open.values() if record.deliveries]
            plans = self.scheduler.plans(entries, self.store.stale, self.store.settings, self.now)
            plan = min(plans, key=lambda plan: plan.wait, default=Plan(math.inf, "firing", [], "queued"))
            if plan.wait <= 0:
                self.sent.append(Sent(round(self.t, 2), plan.event, {record.alert.id for record in plan.records}))
                for record in plan.records:
                    self.store.record_notified(
                        record, "slack", record.alert, self.now, in_digest=plan.event == "digest", previewed=False
                    )
                self.scheduler.note_sent([record.alert for record in plan.records], self.store.settings, self.now)
            elif self.t >= end:
                return self.sent
            else:
                self.t = min(end, self.t + max(1e-4, min(plan.wait, next_expiry)))

    def timeline(self, end):
        return [(sent.at, sent.event, len(sent.ids)) for sent in self.run_until(end)]


@pytest.fixture
def new_simulation(tmp_path):
    return lambda toml="", start=1_800_000_000: Simulation(settings_from(tmp_path, toml), start)


@pytest.fixture
def simulation(new_simulation):
    return new_simulation()
