"""Search, and a user's ended jobs."""

import pytest

from gpuwatch.model.finding import node_finding
from gpuwatch.model.job import Job
from gpuwatch.server.cluster import LiveNode, silent_node
from gpuwatch.server.routes import search as search_route
from tests.store.building import DAY, HOUR, MIDNIGHT, gpu, holds, job, postmortem, process, report, steady
from tests.support.app import AS_ADMIN, local_app

POD = Job(kind="kubernetes", id="speech/tune-x7k2p", namespace="speech", pod="tune-x7k2p")
OOM = node_finding("oom_capacity", "warning", "It did not fit.", ["log: a private line"], "Use a smaller batch.")
# The node, user and job of each, in the order in which they ran, an hour apart.
ENDED = [
    ("node1", "user1", job(1, name="train")),
    ("node1", "user1", job(2, name="pretrain")),
    ("node2", "user13", job(3, name="train-2")),
    ("node2", "user13", job(4, name="train-3")),
    ("node2", "user1", POD),
    ("node2", "xuser1", job(5, name='Übung "100%"')),
    ("node12", "user1", job(6, name="silent")),
]


def put_node(cluster, name, user, running):
    node = LiveNode(name, report(MIDNIGHT, [gpu(holds(1), name="NVIDIA L4")], [process(1, user, running)], node=name))
    cluster.put(node)
    return node


@pytest.fixture(scope="module")
def get(tmp_path_factory):
    with local_app(tmp_path_factory.mktemp("hub"), role="hub") as local:
        local.now = MIDNIGHT + DAY
        history, cluster = local.state.history, local.state.cluster
        for place, (node, user, ended) in enumerate(ENDED):
            history.add(steady(MIDNIGHT + place * HOUR, 60, node=node, processes=[process(1, user, ended)]))
        failure = postmortem("failure", MIDNIGHT + 60, confirmed=True, findings=(OOM,))
        for record in (failure, postmortem("later", MIDNIGHT + 3000), postmortem("guess", pid=2)):
            history.add_postmortem(record)
        put_node(cluster, "node1", "user13", job(7, name="train-4"))
        last = put_node(cluster, *ENDED[-1])
        cluster.put(silent_node(last.summary, last.report, [], up=False))
        yield lambda path, headers=None, **query: local.client.get(
            f"/api/v1/{path}", query_string=query, headers=headers
        )


def found(get, words):
    return [result["name"] for result in get("search", q=words).json["results"]]


@pytest.mark.parametrize(
    ("words", "names"),
    [
        ("TRAIN", ["1", "7", "4", "3", "2"]),
        ("user1", ["user1", "6", POD.id, "2", "1", "user13", "7", "4", "3", "xuser1", "5"]),
        ("node1", ["node1", "7", "2", "1", "node12", "6"]),
        ("user13 node2", ["4", "3"]),
        ("node1 l4", ["node1", "node12"]),
        ("tune-x7k2p", [POD.id]),
        ("pod tune-x7k2p", [POD.id]),
        ("5.batch", ["5"]),
        ("übung", ["5"]),
        ('übung "100%"', ["5"]),
        ("tr_in", []),
        ("account", []),
        (" ", []),
    ],
)
def test_exact_matches_come_before_prefixes_and_those_before_substrings(get, words, names):
    assert found(get, words) == names


def test_a_result_says_whose_job_it_is_where_and_whether_it_has_ended(get):
    def first(words):
        result = get("search", q=words).json["results"][0]
        return result["user"], result["nodes"], result["state"], result["last_seen"]

    assert first("train-4") == ("user13", ["node1"], "running", None)
    assert first("pretrain") == ("user1", ["node1"], "ended", MIDNIGHT + HOUR + 60)
    assert first("silent") == ("user1", ["node12"], "unknown", None)


def test_newer_partial_matches_cannot_hide_an_old_exact_one(get, monkeypatch):
    answer = get("search", q="train", limit=2).json
    assert (len(answer["results"]), answer["total"], answer["complete"]) == (2, 5, True)
    monkeypatch.setattr(search_route, "_MAX_PAST_JOBS_RANKED", 2)
    assert found(get, "train") == ["1", "7", "4", "3"]
    assert not get("search", q="train").json["complete"]


def test_ended_jobs_say_why_and_leave_out_those_of_a_silent_node(get):
    def listed(**query):
        answer = get("ended-jobs", user="user1", **query).json
        return [(each["job"]["id"], (each["postmortem"] or {}).get("id")) for each in answer["jobs"]]

    assert listed() == [(POD.id, None), ("2", "guess"), ("1", "failure")]
    assert listed(failed="true", limit=1) == [("1", "failure")]
    assert listed(since="22h") == [(POD.id, None)]
    assert "a private line" in get("ended-jobs", AS_ADMIN, user="user1").text
    assert "a private line" not in get("ended-jobs", user="user1").text
