"""What a silence covers, from the API in."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from msgspec import structs

from gpuwatch.alerts.coverage import AlertIndex
from gpuwatch.alerts.silences import Silence, matcher_for
from gpuwatch.model.job import Job
from gpuwatch.model.schedulers import Container, SchedulerFacts
from tests.placement.nodes import Node, busy, docker_cgroup
from tests.support.alerts import make_alert, resolved, settings_from
from tests.support.app import AS_ADMIN, local_app
from tests.support.daemons import Daemon
from tests.support.system import RECORDINGS, run_gpuwatch

BEHIND_A_PROXY = '[server]\ntrusted_proxies = ["127.0.0.1"]\nuser_header = "X-User"\nproxy_secret = "from-the-proxy"'
ALERTS = {
    "a": make_alert(node="gpu01", gpu=0, job=Job(kind="slurm", id="907", array_id="900_7", name="my sweep")),
    "b": make_alert(node="gpu02", gpu=1, job=Job(kind="kubernetes", id="serving/vllm-7d9f"), users=("user2",)),
    "c": make_alert("oom_risk", "GPU10", 5, "55", users=("User1",)),
    "d": structs.replace(make_alert("stalled_job", "gpu1", 7, "66"), nodes=("gpu1", "gpu2")),
}


@pytest.fixture
def local(tmp_path):
    with local_app(tmp_path, settings_from(tmp_path, BEHIND_A_PROXY)) as local:
        for alert in ALERTS.values():
            local.state.alerts.update(alert.node, [alert])
        yield local


def as_user(name):
    return {"X-User": name, "X-Gpuwatch-Proxy-Secret": "from-the-proxy", "X-Requested-With": "gpuwatch"}


def add(local, headers=AS_ADMIN, **fields):
    return local.client.post("/api/v1/silences", json={"duration": "2h", "reason": "Known"} | fields, headers=headers)


def get(local, path, **query):
    return local.client.get(f"/api/v1/{path}", query_string=query, headers=AS_ADMIN).json


def letters(alerts):
    return "".join(letter for letter, alert in ALERTS.items() if alert.id in {found["id"] for found in alerts})


def silenced(local):
    return [alert for alert in get(local, "alerts")["alerts"] if alert["silenced"]]


SPELLINGS = [
    *(({"node": text}, "ab") for text in ("gpu[01-02]", "gpu01, gpu02", "gpu01 gpu02", "GPU0?", " gpu0[12] ")),
    ({"node": "gpu[10-20]"}, "c"),
    ({"node": "gpu2"}, ""),  # it only waits for gpu1, whose alert must still be sent
    *(({"gpu": text}, "a") for text in (0, "GPU 0", "gpu0", "GPU-0", "gpu #0", "gpu-GPU01-0")),
    *(({"gpu": text}, "ab") for text in ("0,1", "0 1", "GPUs 0 and 1", "GPU 0, GPU 1", "0-1", "GPU 0-4", "[0-1]")),
    ({"gpu": "GPU-0*"}, ""),  # the start of a UUID, not an index
    ({"job": "serving/vllm-*"}, "b"),
    ({"job": "My Sweep, 55"}, "ac"),
    ({"job": "900_[5-10]"}, "a"),
    ({"user": "USER2,nobody"}, "b"),
    ({"kind": "OOM_*, stalled_job"}, "cd"),
    ({"node": "gpu[01-02]", "gpu": "1,5"}, "b"),
]


def test_the_preview_and_the_silence_cover_the_same_alerts_however_they_are_typed(local):
    for fields, expected in SPELLINGS:
        preview = get(local, "silences/preview", **fields)
        assert (letters(preview["alerts"]), silenced(local)) == (expected, []), fields
        made = add(local, **fields).json
        assert (letters(silenced(local)), made["alert_count"]) == (expected, len(expected)), fields
        local.client.delete(f"/api/v1/silences/{made['id']}", headers=AS_ADMIN)


def test_what_could_never_match_is_refused(local):
    for fields, complaint in [
        ({"node": "gpu[02-01]"}, "low to high"),
        ({"node": "gpu[01-02"}, "unpaired"),
        ({"node": " , ", "user": "user1"}, "node names nothing"),
        ({"gpu": "cuda:0"}, "no index or UUID"),
        ({"gpu": "3-1"}, "low to high"),
        ({"kind": "oom_risk,stray"}, "did you mean stray_context"),
    ]:
        assert complaint in add(local, **fields).json["error"]
    assert get(local, "silences")["silences"] == []


def test_an_unknown_node_or_gpu_is_accepted_with_a_warning(local):
    local.play(RECORDINGS / "placement/darknet.jsonl.gz", seconds=5)
    assert add(local, node="GPU[01-03],rack*").json["warnings"] == ["No known node matches GPU03 and rack*."]
    assert add(local, node="node-01", gpu="7-8").json["warnings"] == ["No known GPU matches 8."]
    assert add(local, node="node-*,gpu2", gpu="GPU 7").json["warnings"] == []


@pytest.mark.parametrize(
    ("fields", "warnings"),
    [
        ({"user": "user1 user2"}, ["'user1 user2' is taken as one user. Separate several with commas."]),
        ({"job": "55, 905 1001"}, ["'905 1001' is taken as one job. Separate several with commas."]),
        ({"job": "my sweep"}, []),
        ({"kind": "node_down", "gpu": 0}, ["This covers nothing, since an alert of kind node_down has no gpu."]),
        ({"kind": "clock*", "user": "a"}, ["This covers nothing, since an alert of kind clock_skew has no user."]),
        ({"kind": "node_down,oom_risk", "user": "user1"}, []),
    ],
)
def test_fields_that_are_unlikely_to_match_are_accepted_with_a_warning(local, fields, warnings):
    assert add(local, **fields).json["warnings"] == warnings


def test_a_silence_that_is_only_spelt_differently_renews_the_first(local):
    spellings = ["gpu[01-02],gpu10", "GPU10 GPU[01-02]", "gpu10, gpu[01-02]"]
    assert len({add(local, node=node).json["id"] for node in spellings}) == 1


def test_a_search_finds_an_alert_from_any_of_its_nodes_also_once_it_has_resolved(local):
    assert letters(get(local, "alerts", node="gpu2")["alerts"]) == "d"
    for alert in ALERTS.values():
        local.state.alerts.update(alert.node, [resolved(alert)])
    for query, expected in [
        ({"node": "GPU2"}, "d"),
        ({"node": "gpu[01-02]"}, "ab"),
        ({"node": "gpu01,gpu02"}, "ab"),
        ({"gpu": "GPU 5"}, "c"),
    ]:
        assert letters(get(local, "alerts", state="resolved", **query)["alerts"]) == expected


def test_a_users_name_is_never_a_pattern_for_other_people(local):
    for name in ("*", "user1,user2", "USER2", "user?"):
        assert add(local, as_user(name), node="*").json["alert_count"] == 0
    assert add(local, as_user("user1"), user="user*").status_code == 403
    add(local, as_user("user1"), node="*")
    assert letters(silenced(local)) == "ad"


def test_a_repeated_save_makes_one_silence(local):
    def save(_):
        body = {"node": "gpu01", "duration": "2h", "reason": "Known"}
        return local.app.test_client().post("/api/v1/silences", json=body, headers=AS_ADMIN).json["id"]

    with ThreadPoolExecutor(4) as pool:
        (first,) = set(pool.map(save, range(4)))
    local.now += 60
    again = add(local, node="gpu01").json
    assert (again["id"], again["expires_at"]) == (first, local.now + 7200)
    others = [{"duration": "1m"}, {"reason": "Another"}, {"gpu": 0}, {"headers": as_user("user1")}]
    assert len({first, *(add(local, node="gpu01", **other).json["id"] for other in others)}) == 5


@pytest.mark.parametrize("scope", ["gpu", "node", "job"])
@pytest.mark.parametrize(
    ("before", "after", "holds"),
    [
        *(({"kind": kind, "name": "train.py"}, {}, True) for kind in ("process", "torchrun", "lease", "docker")),
        ({"kind": "docker", "name": "focused_turing", "program": "train.py"}, {"name": "sad_bohr"}, True),
        ({"kind": "podman", "name": "trainer", "program": "train.py"}, {"name": "other"}, False),
        ({"kind": "process", "name": "*"}, {"name": "train.py"}, False),
        ({"kind": "slurm", "name": "train.py"}, {}, False),
    ],
)
def test_a_silence_outlasts_a_restart_where_no_scheduler_names_the_job(local, scope, before, after, holds):
    first = make_alert(job=Job(id="node1:100", **before))
    restarted = make_alert(job=Job(id="node1:200", **before | after))
    someone_elses = make_alert(job=Job(id="node1:300", **before), users=("user2",))
    other_program = make_alert(job=Job(kind=before["kind"], id="node1:400", name="eval.py"))
    local.state.alerts.update("node1", [first])
    add(local, alert_id=first.id, alert_scope=scope)
    local.state.alerts.update("node1", [restarted, someone_elses, other_program])
    assert {alert["id"] for alert in silenced(local)} == {first.id, *([restarted.id] if holds else [])}


@pytest.mark.parametrize("in_docker", [False, True])
def test_the_jobs_that_an_agent_finds_before_and_after_a_restart_match_one_silence(in_docker):
    containers = (Container(id="a" * 64, name="focused_turing"), Container(id="b" * 64, name="sad_bohr"))
    node = Node(schedulers=SchedulerFacts(containers=containers))
    cgroups = [{"cgroup": docker_cgroup(digit)} if in_docker else {} for digit in "ab"]
    first = node.run("python train.py --seed 1", {0: busy(900)}, until=50, **cgroups[0])
    second = node.run("python -u train.py --seed 2", {0: busy(900)}, since=60, **cgroups[1])
    before, after = node.attributed(0).owners[first].job, node.attributed(100).owners[second].job
    assert before.id != after.id
    assert matcher_for(make_alert(job=before)).matches(make_alert(job=after))


def stored_silence(**fields):
    """Decoded from the fields that release 0.1.0 stored."""
    return msgspec.convert({"id": "1", "reason": "", "author": "", "created_at": 0, "expires_at": 1} | fields, Silence)


def test_a_silence_from_0_1_0_still_reads_brackets_as_a_set_of_characters():
    assert stored_silence(node="gpu[10-20]").covers(ALERTS["d"])
    assert not stored_silence(node="gpu[10-20]", host_lists=True).covers(ALERTS["d"])


def test_the_index_finds_what_covers_does():
    index = AlertIndex(ALERTS.values())
    for ((one, _), (other, _)), own in itertools.product(itertools.combinations(SPELLINGS, 2), (False, True)):
        fields = {name: str(value) for name, value in (one | other | ({"user": "user1"} if own else {})).items()}
        silence = stored_silence(**fields, own_alerts_only=own)
        assert index.covered_by(silence) == list(filter(silence.covers, ALERTS.values()))


def test_the_command_previews_without_adding_and_warns_of_an_unknown_node(tmp_path):
    with Daemon("hub", tmp_path) as hub:
        add = ("silence", "add", "--data-dir", hub.data_dir, "--node", "gpu[01-02]", "--gpu", "GPU 0")
        preview = run_gpuwatch(*add, "--dry-run")
        assert preview.stdout == "node=gpu[01-02] gpu=0 would cover 0 firing alerts.\n"
        assert hub.json("/api/v1/silences")["silences"] == []
        added = run_gpuwatch(*add, "--reason", "Fans", "--json")
        assert json.loads(added.stdout)["active"]
        assert added.stderr == preview.stderr == "gpuwatch: warning: No known node matches gpu01 and gpu02.\n"
