"""Long reports: the stored totals never change an answer, and all rows come from one sorted snapshot."""

import csv
import io
import random
import subprocess
import time
from collections import Counter
from contextlib import closing
from typing import get_args

import pytest

from gpuwatch.config.prices import PriceSettings
from gpuwatch.config.settings import Settings
from gpuwatch.model.usage import SORT_COLUMNS, Grouping
from gpuwatch.store.database import Connection
from gpuwatch.store.history import open_history
from gpuwatch.text import natural_order
from gpuwatch.usage.groups import Filters
from gpuwatch.usage.report import SortedReport
from gpuwatch.usage.report_cache import MAX_CACHED_REPORTS, ReportCache
from tests.store.building import DAY, HOUR, MIDNIGHT, gpu, holds, job, process, report, rolled_up, usage
from tests.support.app import local_app
from tests.support.daemons import Daemon
from tests.support.system import GPUWATCH

DAYS = 24
NOW = MIDNIGHT + DAYS * DAY + 12 * HOUR
PRICES = PriceSettings(gpu_hour={"H100": 2, "L4": 0.5}, kwh=0.25)
MODELS = {"node1": "NVIDIA H100", "node2": "NVIDIA L4", "node3": None}


def held_for_a_minute(start, node, user, number, utilization=50, model=None):
    card = gpu(holds(1, utilization=utilization), name=model or MODELS[node], uuid=f"GPU-{node}")
    owner = process(1, user, job(number, account=f"lab{number % 2}"))
    return rolled_up([report(start + 60, [card], [owner], elapsed=60, node=node)])


def fill(history):
    """Some jobs span days, models and users. Returns the minutes that each held."""
    noise, minutes = random.Random(1), Counter()
    for hour in range(0, DAYS * 24 + 12, 5):
        for place, node in enumerate(MODELS):
            number = hour // noise.choice([7, 7, 40]) * 3 + (place if noise.random() < 0.9 else 0)
            user = f"user{number % 4 if noise.random() < 0.95 else 9}"
            history.add(held_for_a_minute(MIDNIGHT + hour * HOUR, node, user, number, noise.randrange(100)))
            minutes[str(number)] += 1
    return minutes


def all_reports(history):
    periods = (MIDNIGHT - DAY, None), (MIDNIGHT + 3 * DAY + 7 * HOUR, MIDNIGHT + 19 * DAY + 15 * HOUR)
    filters = Filters(), Filters(user="user1"), Filters(account="lab0", model="L4"), Filters(node="node2")
    return [
        usage(history, by, *period, page=range(1000), filters=each, prices=PRICES)
        for by in ("job", "user", "node", "model", "week")
        for period in periods
        for each in (*filters, Filters(model="H100"))
    ]


def without_totals(history):
    with history.database.transaction() as db:
        db.execute("insert into unsummed_jobs select tenant from job_totals")
        db.execute("delete from node_totals")
    return all_reports(history)


def count(history, table):
    with history.database.reading() as db:
        return db.execute(f"select count(*) from {table}").fetchone()[0]


def drop_first_days(history):
    """As release 0.1.0's retention does, which knows nothing of the totals."""
    with closing(Connection(history.database.path)) as db, db.atomic():
        for span in (HOUR, DAY):
            db.execute(f"delete from usage_{span} where start < ?", [MIDNIGHT + 2 * DAY])


CHANGES = {
    "none": lambda history: None,
    "late data": lambda history: history.add(held_for_a_minute(MIDNIGHT + 5 * DAY + 1800, "node1", "user3", 51)),
    "a second user": lambda history: history.add(held_for_a_minute(NOW - 600, "node1", "user8", 51)),
    "a model is learnt": lambda history: history.add(held_for_a_minute(NOW - 600, "node3", "user1", 7, model="L4")),
    "rows expire": drop_first_days,
}


@pytest.fixture
def minutes(history, clock):
    clock.now = NOW
    minutes = fill(history)
    history.maintain()
    return minutes


def test_totals_change_no_report_whatever_happens_to_the_rows_under_them(history, minutes):
    rows = usage(history, "job", page=range(1000)).rows
    assert {row.name: round(row.held_hours * 60) for row in rows} == minutes
    for name, change in CHANGES.items():
        assert count(history, "job_totals where model is not null") > 100
        assert count(history, "job_totals where model is null") > 5
        assert count(history, "node_totals") > 60
        change(history)
        assert all_reports(history) == without_totals(history), name
        history.maintain()


def test_a_file_from_before_the_totals_gets_them(history, minutes, clock):
    summed, expected = count(history, "job_totals"), usage(history, "job")
    with history.database.transaction() as db:
        for (trigger,) in db.execute("select name from sqlite_master where type = 'trigger'").fetchall():
            db.execute(f"drop trigger {trigger}")
        for table in ("job_totals", "node_totals", "unsummed_jobs"):
            db.execute(f"drop table {table}")
    history.close()
    with closing(open_history(Settings(), history.database.path.parent, clock)) as upgraded:
        assert usage(upgraded, "job") == expected
        upgraded.maintain()
        assert (count(upgraded, "job_totals"), usage(upgraded, "job")) == (summed, expected)


def test_every_order_is_right_and_a_first_page_is_the_start_of_the_whole(history, minutes):
    fields = {"utilization": "mean_utilization", "kwh": "energy_kwh", "cost": "cost", "name": "name"}
    for column in SORT_COLUMNS:
        for sign in ("", "-"):
            options = {"sort": sign + column, "prices": PRICES}
            rows = usage(history, "job", page=range(1000), **options).rows
            values = [getattr(row, fields.get(column, f"{column}_hours")) for row in rows]
            known = [value for value in values if value is not None]
            assert values[: len(known)] == sorted(
                known, key=natural_order if column == "name" else None, reverse=bool(sign)
            )
            assert len(rows) == len(minutes)
            assert usage(history, "job", page=range(5, 20), **options).rows == rows[5:20]


@pytest.mark.parametrize("by", get_args(Grouping))
def test_an_empty_history_has_an_empty_year(history, by):
    assert usage(history, by, MIDNIGHT - 365 * DAY, sort="name").rows == []


def test_pages_of_a_snapshot_neither_repeat_nor_skip_and_are_summed_once(tmp_path, monkeypatch):
    with local_app(tmp_path) as local:
        local.now = NOW
        minutes = fill(local.state.history)
        query = {"by": "job", "since": "365d", "limit": 50}
        pages = [local.client.get("/api/v1/usage", query_string=query | {"snapshot": "true"}).json]
        local.state.history.add(held_for_a_minute(NOW - 600, "node1", "user1", 9999))
        with monkeypatch.context() as patch:
            patch.delattr("gpuwatch.server.routes.usage.SortedReport")
            while pages[-1]["next"]:
                pages.append(local.client.get("/api/v1/usage", query_string=query | {"cursor": pages[-1]["next"]}).json)
        assert sorted(row["name"] for page in pages for row in page["rows"]) == sorted(minutes)

        # A cursor whose snapshot is gone, or is another query's, goes on from its row.
        other = query | {"sort": "-name", "cursor": pages[0]["next"]}
        names = [row["name"] for row in local.client.get("/api/v1/usage", query_string=other).json["rows"]]
        assert names == sorted([*minutes, "9999"], key=int, reverse=True)[50:100]
        assert local.client.get("/api/v1/usage?cursor=5-x").status_code == 400


def test_a_snapshot_gives_way_only_when_it_is_finished_or_idle(history, minutes, clock):
    whole, report_cache = SortedReport(history.database, "job", (0, NOW), NOW), ReportCache(clock)
    names = [report_cache.keep(whole, "query") for _ in range(MAX_CACHED_REPORTS)]
    assert report_cache.keep(whole, "query") is None
    assert report_cache.read(names[2], "query", range(1000)).next is None
    assert report_cache.keep(whole, "query")
    assert [bool(report_cache.read(name, "query", range(1))) for name in names] == [True, True, False, True]
    clock.now += 60
    latest = report_cache.keep(whole, "query")
    clock.now += 570
    report_cache.expire()
    assert [name for name in (*names, latest) if report_cache.read(name, "query", range(1))] == [latest]


def test_a_real_hub_streams_more_than_50000_rows(tmp_path):
    jobs, today = 50_001, int(time.time()) // DAY * DAY
    (tmp_path / "data").mkdir(0o700)
    with closing(open_history(Settings(), tmp_path / "data")) as history, history.database.transaction() as db:
        db.conn.executemany("insert into tenants (job_id, job_kind, user) values (?, '', 'a')", zip(range(jobs)))
        db.execute(
            f"insert into usage_{DAY} select ?, 1, 1, id, id, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0 from tenants", [today]
        )
    with Daemon("hub", tmp_path) as hub:
        command = [*GPUWATCH, "report", "--url", hub.url, "--by", "job", "--csv"]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert [row["job"] for row in csv.DictReader(io.StringIO(text))] == list(map(str, reversed(range(jobs))))
        assert "Traceback" not in hub.log
