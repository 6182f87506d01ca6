"""The casebook and the grouping rules, run on simulated time."""

from typing import NamedTuple

import pytest

from gpuwatch.alerts.case import Now
from gpuwatch.alerts.casebook import Casebook
from gpuwatch.alerts.grouping import Grouper
from gpuwatch.alerts.routing import Address
from gpuwatch.alerts.silences import Silence
from tests.support.alerts import settings_from

SLACK = Address("slack", "slack", takes_digest=True)


class Sent(NamedTuple):
    at: float
    event: str
    ids: set


class Office:
    """One Slack that takes every message at once. `t` is the seconds since `start`."""

    def __init__(self, settings, start):
        self.start, self.t, self.clock_error = start, 0.0, 0
        self.book, self.grouper, self.sent = Casebook(settings.notify), Grouper(self.now), []
        self.book.configure(settings.notify, [SLACK], self.now)

    @property
    def now(self):
        return Now(self.start + self.t + self.clock_error, self.t)

    def take(self, *alerts):
        for alert in alerts:
            self.book.apply(None if alert.source == "hub" else alert.node, [alert], None, {}, self.now)

    def restart(self, after):
        self.t += after
        self.grouper = Grouper(self.now)

    def silence(self, seconds, **fields):
        times = {"created_at": self.now.wall, "expires_at": self.now.wall + seconds}
        self.book.put_silence(
            Silence(id=f"s{len(self.book.silences)}", reason="", author="", **times, **fields), self.now
        )

    def run_until(self, end):
        while True:
            upkeep = self.book.pass_time(self.now)
            entries = [(case, case.deliveries["slack"]) for case in self.book.open.values() if case.deliveries]
            plan = self.grouper.plan(entries, self.book.stale, self.book.settings, self.now)
            if plan.wait <= 0:
                self.sent.append(Sent(round(self.t, 2), plan.event, {case.alert.id for case in plan.cases}))
                for case in plan.cases:
                    self.book.record_told(case, "slack", case.alert, plan.event, False, self.now)
                self.grouper.note_sent([case.alert for case in plan.cases], self.book.settings, self.now)
            elif self.t >= end:
                return self.sent
            else:
                self.t = min(end, self.t + max(1e-4, min(plan.wait, upkeep)))

    def timeline(self, end):
        return [(sent.at, sent.event, len(sent.ids)) for sent in self.run_until(end)]


@pytest.fixture
def new_office(tmp_path):
    return lambda toml="", start=1_800_000_000: Office(settings_from(tmp_path, toml), start)


@pytest.fixture
def office(new_office):
    return new_office()
