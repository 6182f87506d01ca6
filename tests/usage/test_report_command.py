import csv
import io
import itertools
import json
import threading
import time

import pytest
from click.testing import CliRunner
from msgspec.structs import replace
from werkzeug.serving import make_server

from gpuwatch.cli.main import main
from gpuwatch.model.job import Reservation
from gpuwatch.server.cluster import LiveNode
from tests.store.building import HOUR, MIDNIGHT, alert, gpu, holds, job, postmortem, process, report, steady
from tests.support.app import local_app

HOSTILE = "\x1b[2J\nroot"


@pytest.fixture
def local(tmp_path, monkeypatch, time_zone):
    with local_app(tmp_path) as local:
        local.now = MIDNIGHT + 2 * HOUR
        cards = [gpu(holds(1, gib=79)), gpu(holds(1), index=1), gpu(holds(2), index=2), gpu(index=3)]
        processes = [process(1), process(2, "user2", job(2, name=HOSTILE, account=None))]
        firing = [alert("stalled_job", 2, index=2)]
        local.state.history.add(steady(MIDNIGHT, HOUR, cards, 600, firing, processes=processes))
        server = make_server("127.0.0.1", 0, local.app, threaded=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        monkeypatch.setenv("GPUWATCH_URL", f"http://127.0.0.1:{server.server_port}")
        yield local
        server.shutdown()


def run(*arguments, status=0):
    result = CliRunner().invoke(main, ["report", *arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout


def test_the_table_shows_waste_and_time_without_data(local):
    assert run("--since", "2024-10-04").splitlines() == [
        "GPU-hours by user, 2024-10-04 00:00 to 2024-10-04 02:00 UTC",
        "",
        "user   held  used  weighted  wasted  idle  stalled  stray  util   kWh",
        "user1  2.00  2.00      1.80       0     0        0      0   90%  0.72",
        "user2  1.00     0         0    1.00     0     1.00      0    0%  0.36",
        "total  3.00  2.00      1.80    1.00     0     1.00      0   60%  1.08",
        "",
        "3.00 of 4.00 observed GPU-hours were held.",
        "GPUs held: 1.5 on average, and 3.0 at the peak.",
        "GPUs that nobody held drew another 0.36 kWh.",
        "No data for 4.00 GPU-hours, 50% of the period.",
    ]


@pytest.mark.parametrize("by", ["user", "job", "account", "partition", "node", "model", "day", "week", "month"])
def test_json_and_csv_agree_and_hold_every_page(local, monkeypatch, by):
    monkeypatch.setattr("gpuwatch.cli.report.PAGE_SIZE", 1)
    period = "--by", by, "--since", "2024-10-04", "--until", "2024-10-04 01:00"
    rows = json.loads(run(*period, "--json"))["rows"]
    cells = list(csv.DictReader(io.StringIO(run(*period, "--csv"))))
    assert [(row["name"] or "", row["held_hours"]) for row in rows] == [(c[by], float(c["held_hours"])) for c in cells]
    assert sum(row["held_hours"] for row in rows) == 3


def test_a_date_is_in_the_callers_time_zone(local, time_zone):
    time_zone("CET-1")
    assert json.loads(run("--since", "2024-10-04 02:00", "--json"))["since"] == MIDNIGHT + HOUR


def test_a_period_before_the_records_says_so(local):
    assert "Nothing was recorded" in run("--since", "2020-01", "--until", "2020-02")


@pytest.mark.parametrize("arguments", [("--by", "job", "--since", "0"), ("--job", "2")])
def test_a_jobs_name_cannot_reach_the_terminal_as_control_codes(local, arguments):
    assert "\\x1b[2J\\nroot" in run(*arguments)


def test_a_dead_job_is_told_why(local):
    local.state.history.add_postmortem(postmortem("abc", MIDNIGHT + HOUR))
    local.state.alerts.update("node1", [alert("oom_risk", 1)])
    text = run("--job", "1")
    assert text.startswith(
        "Job 1 (train, user1, account vision)\n"
        "The job held 2 GPUs for 60 min at 90% utilization; gpuwatch found: memory about to run out.\n\n"
        "Efficiency:  90% mean utilization\n"
        "GPU-hours:   2.00 held, 2.00 used, 1.80 weighted by utilization\n"
        "Peak memory: 79 GiB of 80 GiB, on node1 GPU 0\n"
        "Energy:      0.72 kWh\n"
        "Ended:       with a post-mortem whose cause no log confirms\n"
        "Held:        on node1 from 2024-10-04 00:00 to 2024-10-04 01:00 UTC\n"
    )
    for part in ("likely ran out of memory", "/postmortems/abc/recording", "Memory about to run out"):
        assert part in text


def test_an_epilog_tells_its_job_in_the_past_though_the_agent_still_lists_its_reservation(local, monkeypatch):
    reservation = Reservation(job=job(1), user="user1", gpu_uuids=("GPU-0",))
    local.state.cluster.put(LiveNode("node1", report(local.now, [gpu()], reservations=(reservation,))))
    local.state.alerts.update("node1", [alert("idle_allocation", 1, fix="End it with `scancel 1`.")])
    assert "scancel 1" in run("--job", "1")
    monkeypatch.setenv("SLURM_SCRIPT_CONTEXT", "epilog_slurmd")
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    text = run("--job", "1")
    assert "The job held 2 GPUs" in text
    assert "Next time, ask only for the GPUs" in text
    assert [word for word in ("scancel", "still firing", "has held") if word in text] == []


def test_a_job_has_not_ended_while_its_node_is_silent_unless_a_later_record_lacks_it(local):
    local.state.cluster.put(LiveNode("node1", None))
    assert "not known, since node1 is not reporting" in run("--job", "1")
    local.state.history.add(steady(MIDNIGHT + HOUR, 600, [gpu()], 600))
    assert json.loads(run("--job", "1", "--json"))["ended"]


def test_sorting_and_new_filters_reach_the_server(local):
    rows = json.loads(run("--since", "2024-10-04", "--sort", "-wasted", "--json"))["rows"]
    assert [row["name"] for row in rows] == ["user2", "user1"]
    assert "model H100" in run("--since", "2024-10-04", "--model", "H100", "--partition", "gpu")
    assert "'size' is not a column" in run("--since", "2024-10-04", "--sort", "size", status=2)


def test_an_epilog_waits_for_the_sample_that_sees_the_job_gone_and_for_its_log(local, monkeypatch):
    def next_sample(_):
        if local.state.cluster.get("node1").report.processes:
            local.state.cluster.put(LiveNode("node1", replace(report(local.now, [gpu()]), awaited_jobs=("1",))))
            return
        if next(polls) < 3:
            return
        local.state.cluster.put(LiveNode("node1", report(local.now, [gpu()])))
        local.state.history.add_postmortem(postmortem("abc"))

    polls = itertools.count()
    local.state.cluster.put(LiveNode("node1", report(local.now)))
    monkeypatch.setattr(time, "sleep", next_sample)
    assert "The job has held 2 GPUs" in run("--job", "1")
    monkeypatch.setenv("SLURM_SCRIPT_CONTEXT", "epilog_slurmd")
    answer = json.loads(run("--job", "1", "--json"))
    assert (answer["running"], len(answer["postmortems"])) == (False, 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--job", "9"), "No job '9' has been seen"),
        (("--job", ""), "--job is empty"),
        (("--user", " "), "--user is empty"),
        (("--job", "1", "--since", "1d"), "does not go with --since"),
        (("--job", "1", "--csv"), "does not go with --csv"),
        (("--csv", "--json"), "choose one"),
        (("--since", "soon"), "is not a time"),
    ],
)
def test_bad_input_gets_one_line(local, arguments, cause):
    (line,) = run(*arguments, status=2).splitlines()
    assert cause in line
