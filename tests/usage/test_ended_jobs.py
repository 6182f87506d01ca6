from gpuwatch.config.settings import Settings
from gpuwatch.usage.ended_jobs import large_runs_last_seen
from gpuwatch.usage.job_report import stored_report
from tests.store.building import HOUR, MIDNIGHT, job, process, steady

GROUP = "node1:29500"


def test_a_run_leaves_out_other_users_and_earlier_runs_with_its_address_and_port(history):
    for name, user, node, hour in [
        ("earlier", "user1", "node1", 0),
        ("theirs", "user2", "node1", 1),
        ("a", "user1", "node1", 2),
        ("b", "user1", "node2", 2),
        ("later", "user1", "node1", 4),
    ]:
        rank = process(1, user, job(name, kind="torchrun", group=GROUP))
        history.add(steady(MIDNIGHT + hour * HOUR, HOUR, every=60, node=node, processes=[rank]))
    with history.database.reading() as db:
        period = MIDNIGHT, MIDNIGHT + 6 * HOUR
        (run,) = large_runs_last_seen(db, *period, min_gpu_hours=1.5)
        report = stored_report(db, GROUP, Settings(), only=run.job_ids)
        assert len(large_runs_last_seen(db, *period, min_gpu_hours=0.5)) == 4
    assert (run.user, sorted(run.job_ids)) == ("user1", ["a", "b"])
    assert (report.users, report.usage.held_hours) == (["user1"], 2)
