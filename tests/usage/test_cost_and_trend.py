import csv
import io
import sqlite3
from contextlib import closing

import pytest

from gpuwatch.config.prices import PriceSettings
from gpuwatch.model.usage import SORT_COLUMNS
from gpuwatch.usage.groups import Filters
from gpuwatch.usage.spreadsheet import csv_filename, usage_csv
from tests.store.building import DAY, HOUR, MIDNIGHT, gpu, holds, job, live_until, process, steady, usage

H100, L4, L40S = "NVIDIA H100 80GB HBM3", "NVIDIA L4", "NVIDIA L40S"


@pytest.fixture
def mixed(history):
    """For an hour: two H100s at 50%, an L4 at 10%, an idle L40S, and a card of no known model."""
    held = [(1, 50, H100), (1, 50, H100), (2, 10, L4), (3, 0, L40S), (10, 90, None)]
    cards = [gpu(holds(pid, 10, busy), index=at, name=name) for at, (pid, busy, name) in enumerate(held)]
    processes = [process(pid, f"user{pid}", job(pid, partition="big" if pid == 1 else None)) for pid in (1, 2, 3, 10)]
    history.add(steady(MIDNIGHT, HOUR, cards, every=600, processes=processes))
    return history


@pytest.mark.parametrize(
    ("by", "filters", "held"),
    [
        ("model", Filters(), {H100: 2, None: 1, L4: 1, L40S: 1}),
        ("partition", Filters(), {None: 3, "big": 2}),
        ("user", Filters(model="l4"), {"user2": 1}),
        ("user", Filters(model=H100), {"user1": 2}),
        ("user", Filters(model="B200"), {}),
        ("model", Filters(partition="big"), {H100: 2}),
    ],
)
def test_models_and_partitions(mixed, by, filters, held):
    assert {row.name: row.held_hours for row in usage(mixed, by, filters=filters).rows} == held


def test_weighted_hours_stand_beside_used_hours(mixed):
    (row,) = usage(mixed, filters=Filters(user="user2")).rows
    assert (row.used_hours, row.weighted_hours) == (1, 0.1)


@pytest.mark.parametrize(
    ("prices", "costs", "unpriced"),
    [
        ({}, [None] * 4, None),
        ({"kwh": 0.5}, [0.36, 0.18, 0.18, 0.18], None),
        ({"gpu_hour": {"h100": 3, "L4": 0.5}}, [6, 0.5, None, None], 2),
        ({"gpu_hour": {"*": 1, "H100 80GB": 4, "H100": 3, "L4": 0}, "kwh": 1}, [8.72, 0.36, 1.36, 1.36], 0),
    ],
)
def test_cost_is_held_hours_by_model_and_energy_and_an_unpriced_model_is_not_free(mixed, prices, costs, unpriced):
    counted = usage(mixed, sort="name", prices=PriceSettings(**prices))
    assert [row.cost for row in counted.rows] == costs
    assert counted.total.cost == (pytest.approx(sum(filter(None, costs))) if prices else None)
    assert counted.total.unpriced_hours == unpriced


def test_a_models_name_is_text_to_the_database(history):
    history.add(steady(MIDNIGHT, HOUR, [gpu(holds(1), name="it's ?1 H100")], every=600))
    assert usage(history, prices=PriceSettings(gpu_hour={"H100": 2})).total.cost == 2


@pytest.mark.parametrize("prices", [{"kwh": -1}, {"gpu_hour": {"H100": float("nan")}}, {"gpu_hour": {" ": 1}}])
def test_a_bad_price_names_its_key(prices):
    with pytest.raises(ValueError, match=next(iter(prices))):
        PriceSettings(**prices)


@pytest.mark.parametrize("column", SORT_COLUMNS)
@pytest.mark.parametrize("sign", ["", "-"])
def test_pages_follow_one_order_with_unknown_values_last(mixed, column, sign):
    options = {"sort": sign + column, "prices": PriceSettings(gpu_hour={"H100": 3, "L4": 1})}
    rows = [usage(mixed, "model", page=range(at, at + 1), **options).rows[0] for at in range(4)]
    fields = {"name": "name", "utilization": "mean_utilization", "kwh": "energy_kwh", "cost": "cost"}
    values = [getattr(row, fields.get(column, f"{column}_hours")) for row in rows]
    known = sorted((value for value in values if value is not None), reverse=bool(sign))
    assert values == known + [None] * (4 - len(known))
    assert len({row.name for row in rows}) == 4


def test_the_trend_has_every_day_and_its_peak_outlives_the_hourly_rows(history, clock):
    """Friday has one GPU all day and three more on another node for 10 minutes, Saturday no data, Sunday none held."""
    clock.now = MIDNIGHT + 4 * DAY
    burst = [gpu(holds(1), index=index, name=L4) for index in range(3)]
    history.add(steady(MIDNIGHT, DAY, [gpu(holds(1), name=H100)], every=1800))
    history.add(steady(MIDNIGHT + HOUR, 600, burst, every=40, node="node2"))
    history.add(steady(MIDNIGHT + 2 * DAY, DAY, [gpu(name=H100)], every=1800))
    history.add(steady(MIDNIGHT + 3 * DAY, DAY, [gpu(holds(1), name=H100)], every=1800))
    clock.now = MIDNIGHT + 350 * DAY
    live_until(history, clock, MIDNIGHT + 365 * DAY)
    with history.database.reading() as db:
        assert db.conn.execute("select count(*) from usage_3600").fetchone() == (0,)

    def trend(by, **options):
        rows = usage(history, by, until=MIDNIGHT + 4 * DAY, **options).rows
        return [(row.name, row.held_hours, row.mean_gpus_held, row.peak_gpus_held) for row in rows]

    assert trend("day") == [
        ("2024-10-04", 24.5, 1.02, 4),
        ("2024-10-05", 0, None, None),
        ("2024-10-06", 0, 0, 0),
        ("2024-10-07", 24, 1, 1),
    ]
    assert trend("week") == [("2024-09-30", 24.5, 0.34, 4), ("2024-10-07", 24, 1, 1)]
    assert trend("month") == [("2024-10", 48.5, 0.51, 4)]
    assert trend("month", filters=Filters(model="L4")) == [("2024-10", 0.5, 0.01, 3)]
    assert trend("month", filters=Filters(user="user1")) == [("2024-10", 48.5, 0.51, None)]
    assert trend("model") == [(H100, 48, 0.5, 1), (L4, 0.5, 0.01, 3)]


def test_an_export_names_its_filter_and_its_currency(mixed):
    counted = usage(mixed, "day", MIDNIGHT, filters=Filters(model='H100"\n'), prices=PriceSettings(gpu_hour={"*": 2}))
    (row,) = csv.DictReader(io.StringIO(b"".join(usage_csv([counted])).decode()))
    assert (row["cost"], row["currency"], row["peak_gpus_held"], row["filter"]) == ("4", "USD", "2", 'model=H100"\\n')
    assert csv_filename(counted).startswith("gpu-usage-by-day-model-H100-2024-10-")


def test_the_added_tables_need_no_migration_that_the_last_release_would_refuse(mixed):
    with closing(sqlite3.connect(mixed.database.path)) as db:
        assert db.execute("select name from _sqlite_migrations").fetchall() == [("create_history",)]
