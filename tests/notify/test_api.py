import pytest

from tests.support.alerts import make_alert, resolved, revised
from tests.support.app import AS_ADMIN, local_app
from tests.support.system import wait_for

BEHIND_A_PROXY = """
[server]
trusted_proxies = ["127.0.0.1"]
user_header = "X-User"
proxy_secret = "shared-with-the-proxy"
admins = ["root"]
"""
NOW = 1_800_000_000
STRAY = make_alert(started_at=NOW - 100, summary="darknet holds 410 MiB.")
OOM = make_alert("oom_risk", "node2", 3, "77", NOW - 500, severity="critical", users=("user2",))
NOTE = make_alert("idle_holder", job="43", started_at=NOW - 50, severity="info")
PAST = resolved(make_alert("memory_leak", "node2", 1, "9", NOW - 9000, summary="Träning 100% grows."), after=1000)


def as_user(name):
    return {"X-User": name, "X-Gpuwatch-Proxy-Secret": "shared-with-the-proxy", "X-Requested-With": "gpuwatch"}


@pytest.fixture
def local(tmp_path, configure):
    settings = configure(BEHIND_A_PROXY, notify__preview=True, notify__group_wait="1h")
    with local_app(tmp_path, settings) as local:
        local.now = NOW
        for alert in (NOTE, STRAY, OOM, PAST):
            local.state.alerts.update(alert.node, [alert])
        yield local


def add(local, headers=AS_ADMIN, **fields):
    body = {"duration": "2h", "reason": "Known"} | fields
    return local.client.post("/api/v1/silences", json=body, headers=headers)


def silenced(local):
    return {alert["id"] for alert in local.client.get("/api/v1/alerts").json["alerts"] if alert["silenced"]}


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("", [OOM, STRAY, NOTE]),
        ("state=all", [OOM, STRAY, NOTE, PAST]),
        ("state=resolved", [PAST]),
        ("state=all&node=node2", [OOM, PAST]),
        ("state=all&node=*2", [OOM, PAST]),
        ("state=all&user=user1", [STRAY, NOTE, PAST]),
        ("state=all&job=9", [PAST]),
        ("state=all&gpu=1", [PAST]),
        ("gpu=GPU-node2-3", [OOM]),
        ("state=all&kind=memory_leak", [PAST]),
        ("severity=info", [NOTE]),
        (f"state=all&since={NOW - 8500}&until={NOW - 200}", [OOM, PAST]),
        (f"state=resolved&since={NOW - 7000}", []),
        ("q=DARKNET+410", [STRAY]),
        ("state=all&q=TRÄNING+100%25", [PAST]),
        ("state=all&q=%25%25", []),
    ],
)
def test_alerts_are_filtered_and_ranked_by_harm(local, query, found):
    assert [alert["id"] for alert in local.client.get(f"/api/v1/alerts?{query}").json["alerts"]] == [
        a.id for a in found
    ]


def test_the_cursor_leads_through_firing_and_past_alerts(local):
    pages = [local.client.get("/api/v1/alerts?state=all&limit=1").json]
    while cursor := pages[-1]["next"]:
        pages.append(
            local.client.get("/api/v1/alerts", query_string={"state": "all", "limit": 1, "cursor": cursor}).json
        )
    assert [page["alerts"][0]["id"] for page in pages] == [OOM.id, STRAY.id, NOTE.id, PAST.id]


@pytest.mark.parametrize("query", ["cursor=x", "cursor=1_nan~a", "since=2&until=1", "state=x", "limit=0"])
def test_a_bad_query_is_refused_with_its_cause(local, query):
    answer = local.client.get(f"/api/v1/alerts?{query}")
    assert answer.status_code == 400 and query.partition("=")[0] in answer.json["error"]


def test_an_alert_shows_its_changes_and_why_it_was_not_sent(local):
    def statuses(alert):
        return [delivery["status"] for delivery in local.client.get(f"/api/v1/alerts/{alert.id}").json["deliveries"]]

    leak = make_alert("memory_leak", "node2", 3, "77", NOW)
    local.state.alerts.update("node2", [leak, revised(leak, pids=(5,))])
    add(local, alert_id=STRAY.id)
    assert [statuses(alert) for alert in (OOM, leak, STRAY, NOTE)] == [
        ["waiting"],
        ["inhibited"],
        ["silenced"],
        ["info"],
    ]
    detail = local.client.get(f"/api/v1/alerts/{leak.id}").json
    assert ([change["pids"] for change in detail["changes"]], detail["inhibited_by"]) == ([[4200], [5]], OOM.id)
    assert local.client.get("/api/v1/alerts/nothing").status_code == 404


def test_without_a_receiver_the_alert_says_so(tmp_path):
    with local_app(tmp_path) as local:
        local.state.alerts.update("node1", [STRAY])
        (delivery,) = local.client.get(f"/api/v1/alerts/{STRAY.id}").json["deliveries"]
    assert (delivery["status"], delivery["detail"]) == ("no_destination", "No receiver is set up.")


def test_a_silence_is_made_listed_and_ended(local):
    made = add(local, node="node2", gpu=3, author="user9").json
    assert (made["expires_at"] - NOW, made["author"], made["alert_count"], made["stored"]) == (7200, "user9", 1, True)
    assert silenced(local) == {OOM.id}
    assert local.client.get("/api/v1/alerts").json["alerts"][0]["id"] == STRAY.id, "what is silenced sinks"
    assert [silence["id"] for silence in local.client.get("/api/v1/silences").json["silences"]] == [made["id"]]
    for _ in range(2):
        assert local.client.delete(f"/api/v1/silences/{made['id']}", headers=AS_ADMIN).json["ended_at"] == NOW
    assert (silenced(local), local.client.get("/api/v1/silences").json["silences"]) == (set(), [])
    assert not local.client.get("/api/v1/silences?state=all").json["silences"][0]["active"]
    assert local.client.delete("/api/v1/silences/nothing", headers=AS_ADMIN).status_code == 404


def test_silences_come_in_pages(local):
    made = {add(local, gpu=gpu).json["id"] for gpu in range(3)}
    first = local.client.get("/api/v1/silences?limit=2").json
    second = local.client.get(f"/api/v1/silences?limit=2&cursor={first['next']}").json
    assert ({silence["id"] for silence in first["silences"] + second["silences"]}, second["next"]) == (made, None)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({}, "say what to silence"),
        ({"nodes": "node1"}, "nodes"),
        ({"node": "", "user": "user1"}, "node"),
        ({"kind": "stray"}, "did you mean stray_context"),
        ({"node": "node1", "reason": " "}, "needs a reason"),
        ({"node": "node1", "duration": "soon"}, "not a duration"),
        ({"node": "node1", "duration": 0}, "from 1s to 366d"),
        ({"node": "node1", "duration": "400d"}, "from 1s to 366d"),
    ],
)
def test_a_bad_silence_is_refused_with_its_cause(local, fields, complaint):
    answer = add(local, **fields)
    assert answer.status_code == 400 and complaint in answer.json["error"]


def test_a_user_may_silence_and_unsilence_only_their_own_alerts(local):
    user1, user2 = as_user("user1"), as_user("user2")
    assert add(local, {}, node="*").status_code in (401, 403)
    assert add(local, user1, alert_id=OOM.id).status_code == 403
    assert add(local, user1, user="user2").status_code == 403
    theirs = add(local, user1, node="*", author="root").json
    assert (theirs["author"], silenced(local)) == ("user1", {STRAY.id, NOTE.id})
    by_admin = add(local, as_user("root"), user="user1").json
    assert local.client.delete(f"/api/v1/silences/{theirs['id']}", headers=user2).status_code == 403
    assert local.client.delete(f"/api/v1/silences/{by_admin['id']}", headers=user1).status_code == 403
    assert local.client.delete(f"/api/v1/silences/{theirs['id']}", headers=user1).json["ended_by"] == "user1"


def test_a_user_cannot_use_up_everyones_silences(local):
    assert [add(local, as_user("user1"), job=str(n)).status_code for n in range(51)] == [200] * 50 + [400]
    assert add(local, as_user("user2"), alert_id=OOM.id).status_code == 200


def test_only_an_admin_may_retry_a_receiver(local):
    def retry(name, headers):
        return local.client.post(f"/api/v1/receivers/{name}/retry", headers=headers)

    assert retry("slack", {}).status_code in (401, 403)
    assert retry("slack", as_user("user1")).status_code == 403
    assert retry("slack", as_user("root")).json["name"] == "slack"
    assert retry("slak", AS_ADMIN).status_code == 404


def test_previewed_messages_are_listed_in_pages(local, configure):
    local.state.alerts.reconfigure(configure(notify__preview=True))
    local.state.alerts.update("node1", [resolved(make_alert(job="44"))])
    wait_for(lambda: len(local.state.alerts.messages()) == 2)
    first = local.client.get("/api/v1/notifications?limit=1").json
    second = local.client.get(f"/api/v1/notifications?cursor={first['next']}").json
    assert {message["event"] for message in first["messages"] + second["messages"]} == {"firing", "missed"}
    assert first["preview"] and [receiver["name"] for receiver in first["destinations"]] == ["slack"]
    assert local.client.get("/api/v1/notifications?destination=webhook").json["messages"] == []


def test_alerts_that_are_alike_but_for_their_gpu_come_in_its_order(local):
    local.state.alerts.update("node3", [make_alert("stalled_job", "node3", gpu, started_at=NOW) for gpu in range(8)])
    assert [a["gpus"][0] for a in local.client.get("/api/v1/alerts?node=node3").json["alerts"]] == list(range(8))
