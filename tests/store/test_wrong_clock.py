"""A clock that is wrong for a while erases nothing, and retention still follows a real downtime."""

import math
import sqlite3
from contextlib import closing

import pytest

from gpuwatch.store.retention import read_marks
from tests.store.building import DAY, HOUR, report
from tests.store.building import gpu as card
from tests.support.alerts import make_alert, resolved, settings_from
from tests.support.app import Local, local_app
from tests.support.system import free_port, wait_for
from tests.support.used_folder import FILLED_AT, fill, responses

STORED = ("alerts", "silences", "maintenance", "postmortems", "usage", "chart")


@pytest.fixture
def hub_at(tmp_path, monkeypatch):
    """Its mail server is down, so mail stays pending."""
    email = {"email__url": f"smtp://127.0.0.1:{free_port()}", "email__from": "a@b.org", "email__domain": "b.org"}

    def start(time, **flags):
        monkeypatch.setattr(Local, "now", time)
        return local_app(tmp_path, settings_from(tmp_path, **email | flags), role="hub")

    return start


def maintain(local):
    state = local.state
    state.alerts._maintain()
    state.history.maintain()
    state.cards.maintain(local.now, state.settings.value.history.usage_retention)


def kept(local):
    answers, store = responses(local), local.state.alerts._store
    return {name: answers[name].json for name in STORED} | {
        "cards": (local.state.cards.cards(), answers["cards"].json["total_with_faults"]),
        "mail": list(store.mailboxes.by_user["user1"].notices),
        "opted_out": store.mailboxes.opted_out,
        "pending": set(store.open),
        "first_message": store.messages[0],
    }


@pytest.mark.parametrize(
    ("how", "days"), [("start", 60), ("start", 3650), ("start", -3650), ("step", 3650), ("upgrade", 3650)]
)
def test_a_wrong_clock_erases_nothing(hub_at, tmp_path, how, days):
    error = days * DAY
    with hub_at(FILLED_AT) as local:
        fill(local)
        unsent = make_alert("oom_risk", job="43", started_at=FILLED_AT - HOUR, severity="critical")
        local.state.alerts.update("node1", [unsent, resolved(unsent)])
        wait_for(local.state.alerts.messages)
        before = kept(local)
    assert unsent.id in before["pending"] and before["mail"] == ["ended"]
    if how == "upgrade":  # from files in which no retention clock has run yet
        for path in tmp_path.glob("data/*.db"):
            with closing(sqlite3.connect(path)) as db:
                db.executescript("delete from marks")
    with hub_at(FILLED_AT + (0 if how == "step" else error)) as local:
        for hour in range(3):
            local.now = FILLED_AT + error + hour * HOUR
            maintain(local)
        local.now = FILLED_AT
        maintain(local)
        (firing,) = local.state.alerts.firing()
        assert local.state.alerts.detail(firing.id).silenced_by == "quiet"
    with hub_at(FILLED_AT) as local:
        assert kept(local) == before


def test_a_clock_set_back_does_not_make_expired_detail_look_present(hub_at):
    with hub_at(FILLED_AT, history__retention="1d") as local:
        fill(local)
        for _ in range(30):
            local.now += HOUR
            local.state.history.maintain()
        local.now = 1000
        local.state.history.maintain()
        with local.state.history.database.reading() as db:
            assert read_marks(db)["samples_10"] > FILLED_AT - HOUR


def test_a_node_whose_clock_is_years_behind_keeps_its_cards(hub_at):
    with hub_at(FILLED_AT) as local:
        fill(local)
        before = local.state.cards.cards()
        local.state.cards.observe(report(1000, [card(uuid=before[0].uuid)]))
        maintain(local)
        assert local.state.cards.cards() == before


def test_retention_follows_a_real_downtime_within_two_weeks(hub_at):
    with hub_at(FILLED_AT) as local:
        fill(local)
        wait_for(local.state.alerts.messages)
    with hub_at(FILLED_AT + 500 * DAY) as local:
        for _ in range(math.ceil(14.1 * 24)):
            local.now += HOUR
            maintain(local)
        answers = {name: answer.json for name, answer in responses(local).items()}
    assert [alert["state"] for alert in answers["alerts"]["alerts"]] == ["firing"]
    assert answers["silences"]["silences"] == answers["maintenance"]["maintenance"] == []
    assert answers["postmortems"]["postmortems"] == answers["usage"]["rows"] == []
    assert answers["cards"]["total"] == 0
    assert local.state.alerts._store.mailboxes.by_user.keys() == {"user2"}  # who opted out
