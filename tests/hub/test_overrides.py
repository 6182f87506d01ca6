"""Kinds turned off, and thresholds changed, by account, namespace or partition."""

import gzip

import msgspec
import pytest
from msgspec import structs

from gpuwatch.agent.hub_overrides import HubOverrides
from gpuwatch.collect.recordings import read_recording
from gpuwatch.config.load import load_settings
from gpuwatch.config.render import settings_as_toml
from gpuwatch.config.settings import Settings
from gpuwatch.errors import UserError
from gpuwatch.model.batch import INGEST_PATH, Batch, Sender, SpoolRecord
from gpuwatch.model.job import Job
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.pipeline.node import Pipeline
from tests.nvml_stub.node import StubNode
from tests.support.app import AS_AGENT, local_app
from tests.support.daemons import HURRIED, Daemon
from tests.support.distributed import SLURM, frame, frames, header
from tests.support.system import RECORDINGS, need_root, wait_for

JOB = SLURM | {"SLURM_JOB_ACCOUNT": "vision"}


@pytest.fixture
def with_rules(tmp_path):
    def load(*rules):
        (path := tmp_path / "rules.toml").write_text("".join(f"[[overrides.rules]]\n{rule}\n" for rule in rules))
        return load_settings(path, environ={})

    return load


def steps_of(settings, behaviours, seconds=700, **readings):
    shown = frames(0, (seconds, behaviours), job=JOB)
    for each in shown:
        each["gpus"][-1] |= readings
    return list(map(Pipeline("node-0", settings).step, msgspec.convert(shown, list[Snapshot])))


def test_a_job_must_fit_every_list_and_the_first_threshold_wins(with_rules, tmp_path):
    settings = with_rules(
        'accounts = ["Vision-*"]\npartitions = ["debug"]\nidle_after = "1h"',
        'namespaces = ["research"]\nidle_after = "2h"',
        'partitions = ["debug"]\nidle_after = "3h"\nidle_min_memory = "2G"',
    )

    def hours(**names):
        return settings.for_job(Job(kind="slurm", id="1", **names)).placement.idle_after / 3600

    assert hours(account="vision-1", partition="debug") == 1
    assert (hours(namespace="research"), hours(partition="debug"), hours(account="vision-1")) == (2, 3, 0.5)
    (path := tmp_path / "printed.toml").write_text(settings_as_toml(settings))
    assert load_settings(path, environ={}).overrides == settings.overrides


@pytest.mark.parametrize(
    ("rule", "said"),
    [
        ('off = ["stragler"]', r"overrides.rules\[0\]: off: there is no 'stragler'; did you mean straggler"),
        ('off = ["hardware_fault"]', "about a machine"),
        ('account = ["a"]', "did you mean overrides.rules.accounts"),
        ('accounts = ["a"]', "must turn a kind off or set a threshold"),
        ('accounts = [""]\noff = ["straggler"]', "empty name"),
        ("straggler_after = 0", "straggler_after must be at least 1s"),
        ("low_utilization_percent = 101", "low_utilization_percent must be from 0 to 100"),
        ('idle_after = "soon"', "'soon' is not a duration"),
    ],
)
def test_a_bad_rule_is_refused_with_its_cause(with_rules, rule, said):
    with pytest.raises(UserError, match=said):
        with_rules(rule)


@pytest.mark.parametrize(
    ("kind", "key", "behaviours", "readings"),
    [
        ("stalled_job", "stall_after", ["spins"], {}),
        ("idle_holder", "idle_after", ["idles"], {}),
        ("straggler", "straggler_after", ["trains"] * 2, {"utilization": 30}),
    ],
)
def test_a_rule_changes_the_threshold_for_its_jobs_alone(with_rules, kind, key, behaviours, readings):
    def fires(*rules):
        return kind in {alert.kind for alert in steps_of(with_rules(*rules), behaviours, 300, **readings)[-1].firing}

    assert fires(f'accounts = ["vision"]\n{key} = "2m"')
    assert not fires(f'accounts = ["speech"]\n{key} = "2m"')
    assert not fires(f'{key} = "2m"', f'accounts = ["vision"]\noff = ["{kind}"]')


def test_a_rule_delays_a_stray_context(with_rules):
    snapshots = list(read_recording(RECORDINGS / "placement/darknet.jsonl.gz")[1])[:20]
    for settings, count in (Settings(), 1), (with_rules('misplaced_after = "1h"'), 0):
        *_, step = map(Pipeline("node-0", settings).step, snapshots)
        assert len(step.firing) == count


def test_the_hub_drops_the_alerts_of_an_agent_that_takes_no_overrides(with_rules, tmp_path):
    steps = steps_of(Settings(), ["spins"])
    record = SpoolRecord(changes=tuple(alert for step in steps for alert in step.changes))
    sender = Sender(node="node-0", agent_id="old", version="0.1.0")
    batch = Batch(sender=sender, sent_at=steps[-1].time, report=steps[-1].report, firing=tuple(steps[-1].firing))
    batch = structs.replace(batch, spool_records=(msgspec.Raw(msgspec.msgpack.encode(record)),))
    off = with_rules('accounts = ["vision"]\noff = ["stalled_job"]')
    with local_app(tmp_path, role="hub") as hub:
        hub.now, counts = steps[-1].time, []
        for settings in off, Settings(), off, Settings():
            hub.state.settings.value = settings
            hub.client.post(INGEST_PATH, data=gzip.compress(msgspec.msgpack.encode(batch)), headers=AS_AGENT)
            counts.append(len(hub.client.get("/api/v1/alerts").json["alerts"]))
    assert counts == [0, 1, 0, 1]


def test_an_agent_keeps_the_hubs_rules_and_leaves_out_what_it_does_not_know(with_rules, tmp_path):
    sent = with_rules('off = ["straggler"]\nidle_after = "90m"\nidle_min_memory = "2G"').overrides
    (table,) = sent.as_tables()
    newer = table | {"off": ["straggler", "new_kind"]}, {"users": ["user1"], "off": ["idle_holder"]}
    HubOverrides(tmp_path).take(newer)
    assert HubOverrides(tmp_path).rules == sent.rules


def test_a_reload_of_the_hub_changes_what_a_running_agent_raises(tmp_path):
    env = HURRIED | {"GPUWATCH_INGEST_TOKEN": "the-ingest-token-of-this-test"}
    rule = '[[overrides.rules]]\naccounts = ["vision"]\nstall_after = 1\n'
    need_root()  # only a step daemon of root's shows a job
    spinning = frame(0, ["spins"], job=JOB)
    spinning["processes"].append({"pid": 50, "command": ["slurmstepd: [77.0]"]})
    with (
        Daemon("hub", tmp_path / "hub", env=env) as hub,
        StubNode(header(0), [spinning]) as node,
        Daemon("agent", tmp_path / "agent", "--hub", hub.url, env=node.env | env | {"GPUWATCH_SLURM_SCONTROL": "none"}),
    ):
        hub.reload(rule)
        wait_for(lambda: hub.alerts("stalled_job"), what="the stall, ten minutes early")
        hub.reload(rule + 'off = ["stalled_job"]')
        wait_for(lambda: not hub.alerts("stalled_job"), what="the stall to be turned off")


def test_a_rule_changes_how_soon_growth_is_an_oom_risk(with_rules):
    shown = frames(0, (1500, ["trains"]), job=JOB)
    for step, each in enumerate(shown):  # the card is full about 50 minutes after the last sample
        (gpu,), used = each["gpus"], (14 << 30) + step * (150 << 20)
        gpu |= {"memory_used": used, "memory_free": gpu["memory_total"] - used}
        gpu["allocations"][0]["memory_used"] = used
    for account, kind in ("vision", "oom_risk"), ("speech", "memory_leak"):
        pipeline = Pipeline("node-0", with_rules(f'accounts = ["{account}"]\noom_within = "2h"'))
        *_, last = map(pipeline.step, msgspec.convert(shown, list[Snapshot]))
        assert [alert.kind for alert in last.firing] == [kind]
