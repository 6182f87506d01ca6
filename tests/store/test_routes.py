import csv
import io
import json

import pytest

from gpuwatch.charts.queries import MAX_GPUS, MAX_PROCESSES
from gpuwatch.model.finding import Bystander
from gpuwatch.server.cluster import LiveNode
from gpuwatch.text import GIB
from tests.store.building import (
    DAY,
    HOUR,
    MIDNIGHT,
    alert,
    gpu,
    holds,
    job,
    postmortem,
    process,
    report,
    rolled_up,
    steady,
)
from tests.support.app import local_app
from tests.support.system import RECORDINGS, run_gpuwatch


@pytest.fixture
def local(tmp_path):
    with local_app(tmp_path) as local:
        local.now = MIDNIGHT + HOUR
        yield local


def get(local, path, status=200, **query):
    answer = local.client.get(f"/api/v1/{path}", query_string=query)
    assert answer.status_code == status, answer.text
    return answer.json if answer.is_json else answer


@pytest.mark.parametrize(
    ("since", "points", "step"),
    [("5m", 400, 10), ("6h", 400, 60), ("7d", 400, 1800), ("30d", 1000, 3600), ("31d", 10, 4 * DAY)],
)
def test_the_step_follows_the_range_and_the_points(local, since, points, step):
    local.state.history.add(steady(MIDNIGHT, HOUR, every=60))
    chart = get(local, "history/gpu", node="node1", gpu="GPU-0", since=since, points=points)
    assert (chart["step"], chart["gpu"]["readings"]["memory_used"]["max"][-1]) == (step, 10 * GIB)
    assert len(chart["times"]) <= points


@pytest.mark.parametrize("interval", [2, 7, 45, 300])
def test_a_gap_is_null_and_sparse_samples_are_no_gap(local, interval):
    history = local.state.history
    history.add(steady(MIDNIGHT, 1200, every=interval) + steady(MIDNIGHT + 1800, 1200, every=interval))
    chart = get(local, "history/node", node="node1")
    heat = chart["gpus"][0]["readings"]["temperature_celsius"]["mean"]
    assert (set(heat[:116]), set(heat[121:180]), set(heat[180:296])) == ({60}, {None}, {60})


def test_an_index_means_the_card_that_has_it_now(local):
    for start, uuid in ((0, "GPU-old"), (600, "GPU-new")):
        local.state.history.add(steady(MIDNIGHT + start, 600, [gpu(holds(start), uuid=uuid)], every=60))
    chart = get(local, "history/gpu", node="node1", gpu="0")
    assert (chart["gpu"]["uuid"], [each["pid"] for each in chart["processes"]]) == ("GPU-new", [600])


def test_a_long_sweep_is_drawn_with_few_series_that_still_add_up(local):
    reports = (report(MIDNIGHT + 10 * n, [gpu(holds(n, gib=1 + n % 7))], elapsed=10) for n in range(1, 101))
    local.state.history.add(rolled_up(reports))
    chart = get(local, "history/gpu", node="node1", gpu="0")
    assert (len(chart["processes"]), chart["processes"][-1]["pid"]) == (MAX_PROCESSES, None)
    stacked = [sum(filter(None, step)) or None for step in zip(*(p["memory"] for p in chart["processes"]), strict=True)]
    assert stacked == chart["gpu"]["readings"]["memory_used"]["mean"]


def test_a_large_jobs_totals_count_the_gpus_that_are_not_listed(local):
    cards = [gpu(holds(1), holds(2, utilization=5), index=index) for index in range(8)]
    for node in range(5):
        local.state.history.add(steady(MIDNIGHT, 600, cards, every=60, node=f"node{node}"))
    chart = get(local, "history/job", id="1", points=30)
    assert (len(chart["gpus"]), chart["gpus_left_out"]) == (MAX_GPUS, 40 - MAX_GPUS)
    assert (chart["memory"][0], chart["utilization"][0], chart["gpu_count"][0]) == (400 * GIB, 90, 40)
    assert chart["memory"][-1] is None


def test_a_chart_of_too_many_node_hours_is_refused(local):
    for node in range(40):
        for start in (MIDNIGHT - 29 * DAY, MIDNIGHT):
            local.state.history.add(steady(start, 10, node=f"node{node}"))
    assert "choose a shorter range" in get(local, "history/user", 400, name="user1", since="30d")["error"]
    assert len(get(local, "history/user", name="user1", since="7d")["gpus"]) == MAX_GPUS


@pytest.mark.parametrize(
    ("path", "query", "cause"),
    [
        ("history/node", {"node": "n", "since": "32d"}, "at most 31 days"),
        ("history/user", {"name": "n", "since": "0"}, "at most 31 days"),
        ("history/node", {"node": "n", "since": "1h", "until": "2h"}, "before until"),
        ("history/node", {"node": "n", "points": "99999"}, "points"),
        ("history/gpu", {"node": "n"}, "gpu"),
        ("usage", {"since": "nan"}, "not a time"),
        ("usage", {"since": "2100-01-01", "until": "2101-01-01"}, "future"),
        ("usage", {"by": "colour"}, "by"),
        ("usage", {"cursor": "-1"}, "cursor"),
        ("postmortems", {"cursor": "x"}, "cursor"),
    ],
)
def test_a_bad_query_is_refused_with_its_cause(local, path, query, cause):
    assert cause in get(local, path, 400, **query)["error"]


def test_usage_comes_in_pages_or_whole_as_csv(local):
    local.state.history.add(steady(MIDNIGHT, HOUR, [gpu(holds(n), index=n) for n in range(3)], every=600))
    first = get(local, "usage", by="job", since="0", limit=2)
    second = get(local, "usage", by="job", since="0", limit=2, cursor=first["next"])
    assert [row["name"] for row in first["rows"] + second["rows"]] == ["0", "1", "2"]
    assert (second["next"], second["total"]["held_hours"]) == (None, 3)
    download = get(local, "usage", by="job", since="1h", limit=2, format="csv")
    assert [row["job"] for row in csv.DictReader(io.StringIO(download.text))] == ["0", "1", "2"]
    assert download.headers["Content-Disposition"].endswith(".csv")


def test_a_jobs_report_has_its_peak_its_places_and_what_happened_to_it(local):
    history, manager = local.state.history, local.state.alerts
    history.add(steady(MIDNIGHT, 600, [gpu(holds(1, gib=20), holds(2))], every=60))
    history.add(steady(MIDNIGHT + 600, 60, [gpu(holds(1, gib=70), index=3)], node="node2"))
    history.add_postmortem(postmortem("its-own"))
    history.add_postmortem(postmortem("anothers", pid=2))
    victim = Bystander(user="user1", job=job(1), pids=(1,))
    namesake = alert("idle_holder", 3, job=job(3, name="1"))
    manager.update("node1", [alert("oom_risk", 1), alert("stray_context", 2, at_risk=(victim,)), namesake])

    answer = get(local, "usage/job", id="1")
    assert (answer["peak_memory"], answer["first_seen"], answer["last_seen"]) == (70 * GIB, MIDNIGHT, MIDNIGHT + 660)
    assert [(each["node"], each["gpu"]) for each in answer["gpus"]] == [("node1", 0), ("node2", 3)]
    assert {finding["kind"] for finding in answer["findings"]} == {"oom_risk", "stray_context"}
    assert ([each["id"] for each in answer["postmortems"]], answer["running"]) == (["its-own"], False)

    local.state.cluster.put(LiveNode("node1", report(local.now, processes=[process(1)])))
    assert get(local, "usage/job", id="1")["running"]
    assert "has been seen" in get(local, "usage/job", 404, id="9")["error"]


def test_postmortems_are_filtered_and_paged(local):
    records = [postmortem("a"), postmortem("b", alert_ids=("x",)), postmortem("c", MIDNIGHT + 0.1, "node2", pid=2)]
    for record in records:
        local.state.history.add_postmortem(record)

    def ids(**query):
        page = get(local, "postmortems", limit=1, **query)
        return [each["id"] for each in page["postmortems"]] + (
            ids(**query | {"cursor": page["next"]}) if page["next"] else []
        )

    assert ids() == ["c", "b", "a"]
    assert (ids(node="node2"), ids(job="1"), ids(alert="x"), ids(user="user9")) == (["c"], ["b", "a"], ["b"], [])
    assert get(local, "postmortems/a")["likely_cause"] == "growth"
    get(local, "postmortems/z/recording", 404)


def test_a_real_oom_leaves_a_postmortem_whose_recording_replays(local, tmp_path):
    local.play(RECORDINGS / "memory/card-leak.jsonl.gz")
    (found,) = get(local, "postmortems")["postmortems"]
    answer = get(local, "usage/job", id=found["victim"]["job"]["id"])
    assert answer["postmortems"] == [found]
    assert answer["peak_memory"] >= found["victim"]["memory_used"]
    assert "oom_risk" in {finding["kind"] for finding in answer["findings"]}

    (tmp_path / "last.jsonl.gz").write_bytes(get(local, f"postmortems/{found['id']}/recording").data)
    replayed = run_gpuwatch("replay", tmp_path / "last.jsonl.gz", "--json")
    assert "oom_risk" in {json.loads(line)["kind"] for line in replayed.stdout.splitlines()}


def test_history_that_cannot_be_read_is_said_so_and_live_views_work(local):
    local.state.history.close()
    assert "cannot be read" in get(local, "usage", 503)["error"]
    assert get(local, "nodes")["nodes"] == []
