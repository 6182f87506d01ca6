import csv
import io

import pytest

from gpuwatch.model.gpu import MigInstance
from gpuwatch.model.job import Reservation
from gpuwatch.store.user_jobs import find_job
from gpuwatch.text import GIB
from gpuwatch.usage.groups import Filters
from gpuwatch.usage.spreadsheet import text_cell, usage_csv
from tests.store.building import DAY, HOUR, MIDNIGHT, alert, gpu, holds, job, process, report, rolled_up, steady, usage

TWO_USERS = [process(1), process(2, "user2", job(2, account="speech"))]


def an_hour_of(history, gpus, start=MIDNIGHT, **fields):
    history.add(steady(start, HOUR, gpus, every=60, **{"processes": TWO_USERS} | fields))
    return {row.name: row for row in usage(history).rows}


def parts(row):
    values = row.held_hours, row.used_hours, row.idle_hours, row.stalled_hours, row.stray_hours, row.unknown_hours
    return pytest.approx(values, abs=0.001)


def test_a_working_job_holds_and_uses_its_gpu_and_its_energy(history):
    rows = an_hour_of(history, [gpu(holds(1, utilization=40)), gpu(index=1, power_watts=60)])
    assert parts(rows["user1"]) == (1, 1, 0, 0, 0, 0)
    assert (rows["user1"].mean_utilization, rows["user1"].energy_kwh) == (40, 0.36)
    assert (usage(history).observed_hours, usage(history).unheld_energy_kwh) == (2, 0.06)


def test_a_shared_gpu_is_counted_once_and_divided_by_memory(history):
    rows = an_hour_of(history, [gpu(holds(1, gib=30), holds(2, gib=10, utilization=0))])
    assert parts(rows["user1"]) == (0.75, 0.75, 0, 0, 0, 0)
    assert parts(rows["user2"]) == (0.25, 0, 0.25 * 59 / 60, 0, 0, 0)
    assert (usage(history).total.held_hours, usage(history).total.energy_kwh) == (1, 0.36)


@pytest.mark.parametrize(
    ("first", "second", "card", "kwh"),
    [(2, 88, 90, (0.008, 0.352)), (0, 0, 0, (0.324, 0.036)), (None, None, 90, (0.324, 0.036))],
)
def test_a_shared_gpus_energy_is_divided_by_work_where_that_is_known(history, first, second, card, kwh):
    rows = an_hour_of(history, [gpu(holds(1, 72, first), holds(2, 8, second), utilization=card)])
    assert (rows["user1"].energy_kwh, rows["user2"].energy_kwh) == pytest.approx(kwh)
    assert (rows["user1"].held_hours, rows["user2"].held_hours) == (0.9, 0.1)


def test_several_processes_of_one_job_hold_one_gpu(history):
    rows = an_hour_of(history, [gpu(holds(1), holds(2))], processes=[process(1), process(2, of=job(1))])
    assert rows["user1"].held_hours == 1


def test_short_pauses_are_not_waste(history):
    cards = [gpu(holds(1, utilization=90 * (step // 5 % 2))) for step in range(360)]
    history.add(rolled_up(report(MIDNIGHT + 10 * step, [card], elapsed=10) for step, card in enumerate(cards, 1)))
    assert parts(usage(history).total) == (1, 0.5, 0, 0, 0, 0)


def test_a_reserved_gpu_is_held_though_nothing_runs_on_it(history):
    reservation = Reservation(job=job(1, name=None), user=None, gpu_uuids=("GPU-0", "GPU-1"))
    rows = an_hour_of(history, [gpu(holds(1)), gpu(index=1)], reservations=(reservation,))
    assert list(rows) == ["user1"]
    assert parts(rows["user1"]) == (2, 1, 59 / 60, 0, 0, 0)


def test_a_stray_wastes_its_memory_and_not_the_card(history):
    cards = [gpu(holds(1), holds(2, gib=0.8, utilization=0)), gpu(holds(2, gib=0.8, utilization=0), index=1)]
    rows = an_hour_of(history, cards, firing=[alert("stray_context", 2), alert("stray_context", 2, index=1)])
    assert parts(rows["user1"]) == (0.99, 0.99, 0, 0, 0, 0)
    assert parts(rows["user2"]) == (0.02, 0, 0, 0, 0.02, 0)


def test_a_stalled_job_wastes_its_gpu_at_full_utilization(history):
    rows = an_hour_of(history, [gpu(holds(1)), gpu(holds(2), index=1)], firing=[alert("stalled_job", 1)])
    assert parts(rows["user1"]) == (1, 0, 0, 1, 0, 0)
    assert (rows["user1"].wasted_hours, rows["user2"].wasted_hours) == (1, 0)


def test_mig_counts_by_its_share_and_its_unknown_work_is_not_waste(history):
    sizes = {"MIG-a": 40, "MIG-b": 20, "MIG-c": 20}
    instances = tuple(MigInstance(uuid=uuid, memory_total=gib * GIB) for uuid, gib in sizes.items())
    card = gpu(holds(1, utilization=0, mig_uuid="MIG-a"), mig_instances=instances, utilization=None)
    reservation = Reservation(job=job(2), user="user2", gpu_uuids=("MIG-b",))
    rows = an_hour_of(history, [card], reservations=(reservation,))
    assert parts(rows["user1"]) == (0.5, 0, 0, 0, 0, 0.5)
    assert rows["user1"].mean_utilization is None
    assert parts(rows["user2"]) == (0.25, 0, 0.25 * 59 / 60, 0, 0, 0)


def test_mps_clients_are_not_idle_because_the_server_gets_their_credit(history):
    card = gpu(holds(1, utilization=0, kind="mps"), holds(2, utilization=80))
    assert an_hour_of(history, [card])["user1"].used_hours == 0.5


def test_a_display_server_holds_nothing(history):
    assert an_hour_of(history, [gpu(holds(1, utilization=3))], processes=[process(1, system=True)]) == {}


def test_work_by_hidden_processes_belongs_to_an_unknown_owner(history):
    rows = an_hour_of(history, [gpu(utilization=90, power_watts=None)])
    assert (list(rows), rows[None].used_hours, rows[None].energy_kwh) == ([None], 1, None)


@pytest.fixture
def two_nodes(history):
    an_hour_of(history, [gpu(holds(1)), gpu(holds(2), index=1)])
    an_hour_of(history, [gpu(holds(1))], node="node2")
    an_hour_of(history, [gpu()], node="node3")
    return history


@pytest.mark.parametrize(
    ("by", "filters", "held"),
    [
        ("user", Filters(), {"user1": 2, "user2": 1}),
        ("job", Filters(), {"1": 2, "2": 1}),
        ("account", Filters(), {"vision": 2, "speech": 1}),
        ("node", Filters(), {"node1": 2, "node2": 1, "node3": 0}),
        ("node", Filters(user="user2"), {"node1": 1}),
        ("job", Filters(account="vision", node="node2"), {"1": 1}),
        ("user", Filters(node="no' or '1"), {}),
    ],
)
def test_grouping_and_filters(two_nodes, by, filters, held):
    counted = usage(two_nodes, by, filters=filters)
    assert [(row.name, row.held_hours) for row in counted.rows] == list(held.items())
    assert counted.total.held_hours == sum(held.values())


def test_time_without_data_is_shown_for_each_node_that_should_have_reported(two_nodes):
    counted = usage(two_nodes, "node", MIDNIGHT, MIDNIGHT + 3 * HOUR)
    assert {row.name: row.no_data_hours for row in counted.rows} == {"node1": 4, "node2": 2, "node3": 2}
    assert (counted.observed_hours, counted.no_data_hours, counted.recorded_since) == (4, 8, MIDNIGHT)
    later = usage(two_nodes, "node", MIDNIGHT + 5 * HOUR, MIDNIGHT + 6 * HOUR, expected_nodes={"node2"})
    assert {row.name: row.no_data_hours for row in later.rows} == {"node2": 1}


@pytest.mark.parametrize(
    ("since", "until", "hours"), [(0, 72, 72), (5, 7, 2), (23, 49, 26), (24, 48, 24), (5.5, 6.5, 2), (70, 500, 2)]
)
def test_a_period_is_counted_in_whole_hours_across_days(history, clock, since, until, hours):
    clock.now = MIDNIGHT + 3 * DAY
    history.add(steady(MIDNIGHT, 3 * DAY, every=1800))
    counted = usage(history, "user", MIDNIGHT + since * HOUR, MIDNIGHT + until * HOUR)
    assert (counted.total.held_hours, counted.until - counted.since, counted.no_data_hours) == (hours, hours * HOUR, 0)


def test_time_before_a_nodes_first_record_is_not_missing_but_a_later_outage_is(history, clock):
    for node, hour in [("node1", 0), ("node1", 3), ("node2", 3)]:
        an_hour_of(history, None, MIDNIGHT + hour * HOUR, node=node)
    counted = usage(history, "node", MIDNIGHT - 30 * DAY, MIDNIGHT + 4 * HOUR)
    assert {row.name: row.no_data_hours for row in counted.rows} == {"node1": 2, "node2": 0}
    assert (counted.no_data_hours, counted.mean_gpus_held) == (2, 0.75)


def test_a_pods_account_is_its_namespace(history):
    pod = job("research/trainer-0", kind="kubernetes", account=None, namespace="research")
    an_hour_of(history, None, processes=[process(1, of=pod)])
    assert [row.name for row in usage(history, "account").rows] == ["research"]


def test_details_that_the_scheduler_gives_late_reach_the_whole_job(history):
    for hour, details in enumerate([{"account": None}, {}, {"account": None, "name": None}]):
        an_hour_of(history, None, MIDNIGHT + hour * HOUR, processes=[process(1, of=job(1, **details))])
    (row,) = usage(history, "job").rows
    assert (row.job, row.held_hours) == (job(1), 3)


@pytest.mark.parametrize(
    ("asked", "found"),
    [("4", ["4"]), ("3_7", ["4"]), ("3", ["4", "5"]), ("4.batch", ["4"]), ("run", ["6"]), ("%", []), ("3_", [])],
)
def test_a_job_is_found_by_any_of_its_ids(history, asked, found):
    jobs = [job(4, array_id="3_7"), job(5, array_id="3_10"), job(6, group="run"), job(31, array_id="30_1")]
    processes = [process(pid, of=each) for pid, each in enumerate(jobs)]
    an_hour_of(history, [gpu(*map(holds, range(4)))], processes=processes)
    with history.database.reading() as db:
        assert [tenancy.job.id for tenancy in find_job(db, asked)] == found


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "  =1", "\t=1", "\r=1", "x;=1", "x\n=1", '"=1'])
def test_no_cell_starts_a_formula(text):
    assert not any(part.lstrip(' \t\r"').startswith(tuple("=+-@")) for part in text_cell(text).split(";"))
    assert "\n" not in text_cell(text)


def test_csv_reads_back_with_odd_names_and_a_row_for_missing_time(history):
    an_hour_of(history, None, processes=[process(1, "üser", job(1, name='=a,"b"'))])
    text = b"".join(usage_csv([usage(history, "job", MIDNIGHT, MIDNIGHT + 10 * HOUR)])).decode()
    row, missing = csv.DictReader(io.StringIO(text))
    assert (row["job"], row["job_name"], row["user"], row["held_hours"]) == ("1", '\'=a,"b"', "üser", "1")
    assert list(row).index("until") == 17  # where release 0.1.0 has it
    assert (row["wasted_hours"], row["since"]) == ("0", "2024-10-04T00:00:00Z")
    assert (missing["job"], missing["held_hours"], missing["no_data_hours"]) == ("(no data)", "", "9")


def test_a_process_that_is_exiting_stays_its_owners(history):
    exiting = process(1, user=None, of=job("node1:1", kind="process"))
    seen = [[process(1)], [exiting], [exiting], [], [exiting]]
    cards = [[gpu(holds(1))] if processes else [gpu()] for processes in seen]
    history.add(rolled_up(report(MIDNIGHT + 36 * n, cards[n], seen[n], elapsed=36) for n in range(5)))
    assert [(row.name, row.held_hours) for row in usage(history).rows] == [("user1", 0.03), (None, 0.01)]
