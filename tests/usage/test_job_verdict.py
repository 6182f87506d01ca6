import pytest
from msgspec.structs import replace

from gpuwatch.charts.queries import Window, job_history
from gpuwatch.config.overrides import Override, OverrideSettings
from gpuwatch.config.prices import PriceSettings
from gpuwatch.config.settings import Settings
from gpuwatch.model.finding import node_finding
from gpuwatch.model.host_use import HostUse
from gpuwatch.model.kinds import LIVE_KINDS
from gpuwatch.text import GIB
from gpuwatch.usage.job_report import stored_report
from gpuwatch.usage.job_verdict import facts, fix_of, with_verdict
from tests.store.building import HOUR, MIDNIGHT, alert, gpu, holds, job, postmortem, steady


def judged(history, *percents, gib=40, seconds=HOUR, **fields):
    cards = [gpu(holds(1, gib, percent), index=at, name="NVIDIA H100") for at, percent in enumerate(percents)]
    history.add(steady(MIDNIGHT, seconds, cards, every=60))
    with history.database.reading() as db:
        report = stored_report(db, "1", Settings(prices=PriceSettings(gpu_hour={"H100": 2.5}, currency="EUR")))
    return with_verdict(replace(report, **fields))


def test_a_job_at_3_percent_is_told_so_with_its_figures(history):
    host = HostUse(cpus_used=3.9, cpus_granted=4, ram_used=20 * GIB, ram_limit=64 * GIB)
    report = judged(history, 3, host_mean=host, host_peak=host)
    assert report.verdict == "The job made little use of 1 GPU (H100): 3% utilization over 60 min."
    assert facts(report) == [
        ("Efficiency", "3% mean utilization"),
        ("GPU-hours", "1.00 held, 1.00 used, 0.03 weighted by utilization"),
        ("Peak memory", "40 GiB of 80 GiB, on node1 GPU 0"),
        ("CPU", "3.9 of 4 cores on average"),
        ("RAM", "20 GiB of 64 GiB at its peak"),
        ("Energy", "0.36 kWh"),
        ("Cost", "2.50 EUR"),
        ("Ended", "with no failure seen; gpuwatch does not know its exit status"),
    ]


@pytest.mark.parametrize(
    ("percents", "fields", "verdict", "advice"),
    [
        ((90, 92), {}, "held 2 GPUs (H100) for 60 min at 91% utilization.", None),
        ((3,), {"seconds": 120}, "held 1 GPU (H100) for 2 min at 3%", None),
        ((3,), {"ended": False, "running": True}, "has made little use", "name no reason"),
        ((3,), {"gib": 2}, "made little use", "smaller card"),
        ((3,), {"host_mean": HostUse(cpus_used=2, cpus_granted=2)}, "made little use", "more CPUs"),
        ((3,), {"host_mean": HostUse(io_wait=70)}, "made little use", "I/O for 70%"),
        ((3,), {"findings": [alert("low_utilization", 1, fix="Add loaders.")]}, "over 60 min.", "Add loaders."),
        ((0,), {}, "wasted 98% of that time (idle).", "only while the program uses it"),
        ((95, 0, 0, 0), {}, "wasted 74%", "no work to 3 of its 4 GPUs"),
        ((90,), {"host_peak": HostUse(ram_used=95, ram_limit=100)}, "at 90%", "95% of its limit"),
        ((90,), {"findings": [alert("throttled", 1, job=None)]}, "found: clocks held down.", "Tell the admin"),
    ],
)
def test_verdict_and_advice(history, percents, fields, verdict, advice):
    report = judged(history, *percents, **fields)
    assert verdict in report.verdict
    assert [advice in line for line in report.advice] == ([True] if advice else [])


def test_a_failure_leads_and_only_the_advice_can_quote_the_log(history):
    cause = node_finding("oom_capacity", "critical", "secret", ["secret"], "Halve the secret batch.")
    death = postmortem("abc", MIDNIGHT + HOUR, confirmed=True, findings=(cause,)).postmortem
    report = judged(history, 3, postmortems=[death])
    assert report.verdict == "The job failed after 60 min, on node1 GPU 0: too big for the card."
    assert (report.ending, report.advice) == ("failed: too big for the card", ["Halve the secret batch."])
    assert with_verdict(replace(report, postmortems=[death.without_log_text()])).advice == []


def test_no_kinds_fix_tells_the_owner_of_an_ended_job_to_end_it(history):
    fix = "End it with `scancel 1`. Or use `kill -KILL 7`. Try `kubectl -n a delete pod b`. Set the device first."
    report = judged(history, 90)
    for kind in LIVE_KINDS:
        assert "`" not in fix_of(alert(kind, 1, fix=fix), report)
        assert fix_of(alert(kind, 1, fix=fix), replace(report, ended=False)) == fix
    assert fix_of(alert("stray_context", 1, fix=fix), report) == "Set the device first."


@pytest.mark.parametrize("kind", ["memory_leak", "oom_risk"])
def test_an_ended_job_is_not_told_to_save_a_checkpoint(history, kind):
    advice = fix_of(alert(kind, 1, fix="Save a checkpoint while there is time."), judged(history, 90))
    assert "step" in advice and "checkpoint" not in advice


def test_a_job_too_large_to_draw_keeps_the_rank_that_differs(history):
    judged(history, *[95] * 39, 35, seconds=120)
    chart = job_history(history, "1", Window(MIDNIGHT, MIDNIGHT + 120))
    assert (chart.gpus_left_out, chart.gpus[-1].gpu, chart.gpus[-1].utilization[0]) == (8, 39, 35)


def test_an_ended_job_is_not_told_to_restart_for_its_straggler(history):
    report = judged(history, 90)
    for reason, advice in [("slow_clock", "Tell the admin"), ("shared_gpu", "Next time"), ("idle_rank", "next run")]:
        assert advice in fix_of(alert("straggler", 1, fix="Restart the job.", reason=reason), report)


def test_another_jobs_finding_is_named_as_such_and_displaces_no_advice(history):
    report = judged(history, 3, gib=2, findings=[alert("oom_risk", 2, job=job(2))])
    assert report.verdict.endswith("memory about to run out (another job's).")
    assert ["smaller card" in line for line in report.advice] == [True]


@pytest.mark.parametrize("rule", [Override(low_utilization_percent=2), Override(off=("low_utilization",))])
def test_the_verdict_follows_the_overrides(history, rule):
    assert "little use" in judged(history, 3).verdict
    with history.database.reading() as db:
        report = with_verdict(stored_report(db, "1", Settings(overrides=OverrideSettings(rules=(rule,)))))
    assert (report.verdict, report.advice) == ("The job held 1 GPU (H100) for 60 min at 3% utilization.", [])
