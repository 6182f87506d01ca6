"""Delivery to receivers that fail in every way."""

import logging
import time
from itertools import pairwise

import pytest

from tests.support.alerts import make_alert, resolved
from tests.support.receivers import HANG, OK, MockWebhook, Reply
from tests.support.system import free_port, wait_for


def standing(manager, alert):
    return {delivery.destination: delivery.status for delivery in manager.detail(alert.id).deliveries}


def test_429_is_retried_no_sooner_than_asked(open_manager, slack):
    slack.script(Reply(429, "rate_limited", {"Retry-After": "2"}))
    manager = open_manager(slack__webhook=slack.url)
    manager.update("node1", [make_alert()])
    wait_for(lambda: slack.requests)
    manager.update("node1", [make_alert(job="42")])
    slack.wait_for(1)
    assert slack.requests[1].tick - slack.requests[0].tick >= 2


def test_500_is_retried_with_growing_pauses_until_it_gets_through(open_manager, slack):
    slack.script(Reply(500), Reply(503))
    manager, alert = open_manager(slack__webhook=slack.url), make_alert()
    manager.update("node1", [alert])
    wait_for(lambda: standing(manager, alert) == {"slack": "delivered"})
    first, second = (later.tick - earlier.tick for earlier, later in pairwise(slack.requests))
    assert first >= 1 and second >= 2
    health = manager.health().destinations[0]
    assert (health.sent, health.failed, health.queued, health.last_error) == (1, 2, 0, None)


def test_404_is_shown_and_a_changed_webhook_is_tried_at_once(open_manager, configure, slack, hook):
    slack.default = Reply(404, "channel_not_found")
    manager, alert = open_manager(slack__webhook=slack.url), make_alert()
    manager.update("node1", [alert])
    wait_for(lambda: standing(manager, alert) == {"slack": "refused"})
    assert manager.detail(alert.id).deliveries[0].detail == "Slack answered 404 (channel_not_found)."
    assert manager.health().destinations[0].refused
    time.sleep(1.5)  # longer than the first back-off
    manager.reconfigure(configure(slack__webhook=hook.url))
    assert alert.summary in hook.wait_for(1)[0].text
    assert len(slack.requests) == 1
    assert not manager.health().destinations[0].refused


def test_a_new_alert_is_tried_at_once_after_a_refusal_and_takes_the_refused_one_along(open_manager, hook):
    hook.script(Reply(403))
    manager, refused, later = open_manager(webhook__url=hook.url), make_alert(), make_alert(job="42")
    manager.update("node1", [refused])
    wait_for(lambda: standing(manager, refused) == {"webhook": "refused"})
    manager.update("node1", [later])
    assert [alert["id"] for alert in hook.wait_for(1, timeout=20)[0].json["alerts"]] == [refused.id, later.id]


def test_a_layout_that_slack_rejects_is_sent_as_plain_text(open_manager, slack):
    slack.script(Reply(400, "invalid_blocks"))
    open_manager(slack__webhook=slack.url).update("node1", [alert := make_alert()])
    (message,) = slack.wait_for(1)
    assert "blocks" not in message.json and alert.summary in message.json["text"]


def test_a_hung_receiver_holds_up_neither_the_others_nor_the_stop(open_manager, slack, hook):
    slack.default = HANG
    flags = {"slack__webhook": slack.url, "webhook__url": hook.url, "notify__timeout": "100s"}
    manager, alert = open_manager(**flags), make_alert()
    manager.update("node1", [alert])
    wait_for(lambda: slack.requests)
    hook.wait_for(1)
    manager.update("node1", [resolved(alert)])
    hook.wait_for(2)
    manager.stop()
    assert "stopped before an answer" in manager.health().destinations[0].last_error, "not after Slack's timeout"
    slack.default = OK
    open_manager(**flags)
    assert "Fired and resolved" in slack.wait_for(1)[0].text
    assert len(hook.messages) == 2


def test_an_answer_that_does_not_come_is_given_up_on_and_asked_for_again(open_manager, slack):
    slack.script(HANG)
    open_manager(slack__webhook=slack.url, notify__timeout="0.1s").update("node1", [make_alert()])
    slack.wait_for(1)
    assert slack.requests[0].status is None


def test_an_alert_that_resolves_while_its_message_is_under_way_is_still_closed(open_manager, hook):
    manager, alert = open_manager(webhook__url=hook.url), make_alert()
    with hook.lock:  # the receiver reads the request, and waits here
        manager.update("node1", [alert])
        time.sleep(1)
        manager.update("node1", [resolved(alert)])
    wait_for(lambda: hook.messages and hook.messages[-1].json["alerts"][0]["state"] == "resolved")
    assert [message.json["event"] for message in hook.messages] in (["firing", "resolved"], ["missed"])


@pytest.mark.parametrize("failure", ["closed port", "echoes the URL", "redirects"])
def test_the_url_is_never_logged_stored_or_shown(open_manager, slack, caplog, tmp_path, failure):
    caplog.set_level(logging.DEBUG)
    slack.default = Reply(404, f"no {slack.url}") if failure != "redirects" else Reply(302, "", {"Location": slack.url})
    url = slack.url.replace(str(slack.port), str(free_port())) if failure == "closed port" else slack.url
    manager, alert = open_manager(slack__webhook=url), make_alert()
    manager.update("node1", [alert])
    wait_for(lambda: manager.health().destinations[0].last_error)
    shown = repr([manager.health(), manager.detail(alert.id), manager.messages()])
    manager.stop()
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("alerts.db*"))
    assert "slack: Slack" in caplog.text
    assert "s3cret" not in shown + caplog.text + stored.decode("latin-1")


def test_preview_sends_nothing_and_what_still_fires_is_sent_when_it_ends(open_manager, configure, slack):
    manager, lasting, over = (
        open_manager(slack__webhook=slack.url, notify__preview=True),
        make_alert(),
        make_alert(job="2"),
    )
    manager.update("node1", [lasting, over])
    wait_for(manager.messages)
    manager.update("node1", [resolved(over)])
    wait_for(lambda: len(manager.messages()) == 2)
    assert [(m.status, m.event) for m in manager.messages()] == [("preview", "resolved"), ("preview", "firing")]
    assert standing(manager, lasting) == {"slack": "preview"}
    assert not slack.requests
    manager.reconfigure(configure(slack__webhook=slack.url))
    assert lasting.id in slack.wait_for(1)[0].text and over.id not in slack.messages[0].text


def test_preview_needs_no_webhook(open_manager):
    manager = open_manager(notify__preview=True)
    manager.update("node1", [alert := make_alert()])
    assert alert.summary in wait_for(manager.messages)[0].text


def test_routes_send_to_a_named_channel_and_the_owner_is_mentioned(open_manager, slack):
    with MockWebhook() as team:
        manager = open_manager(
            f"""
            slack.members = {{ user2 = "U02" }}
            notify.channels = [{{ name = "team", webhook = "{team.url}" }}]
            notify.routes = [{{ users = ["user2"], to = ["team"] }}]
            """,
            slack__webhook=slack.url,
        )
        theirs, other = make_alert(users=("user2",)), make_alert(job="42")
        manager.update("node1", [theirs, other])
        to_team, to_all = team.wait_for(1)[0].text, slack.wait_for(1)[0].text
    assert f"https://gpus.example/watch/alerts/{theirs.id}" in to_team and "<@U02>" in to_team
    assert other.id in to_all and theirs.id not in to_all and "<@" not in to_all


def test_the_digest_is_sent_once_its_time_has_come(open_manager, slack):
    manager, alert = open_manager(slack__webhook=slack.url), make_alert("idle_holder")
    manager.update("node1", [alert])
    assert (standing(manager, alert), manager.health().destinations[0].queued) == ({"slack": "digest"}, 0)
    manager.stop()
    open_manager(slack__webhook=slack.url, clock=lambda: time.time() + 26 * 3600)
    assert "Daily digest" in slack.wait_for(1)[0].text


def test_an_announcement_is_sent_once_for_its_key_even_across_restarts(open_manager, slack):
    for week in (1, 1, 2):
        manager = open_manager(slack__webhook=slack.url)
        manager.announce(f"week {week}", f"Usage in week {week}", ["user1: 80 GPU-hours"])
        wait_for(lambda manager=manager, week=week: len(manager.messages()) >= week)
        manager.stop()
    assert [message.json["text"] for message in slack.messages] == [
        f"Usage in week {week}\nuser1: 80 GPU-hours" for week in (1, 2)
    ]


def test_the_webhook_gets_the_contracts_shape_and_its_token(open_manager, hook):
    open_manager(webhook__url=hook.url, webhook__token="t0ken").update("node1", [alert := make_alert()])
    (message,) = hook.wait_for(1)
    (sent,) = message.json["alerts"]
    assert message.headers["Authorization"] == "Bearer t0ken"
    assert (message.json["version"], message.json["event"]) == (1, "firing")
    assert sent["url"].endswith(f"/alerts/{alert.id}")
    finding = {"kind", "severity", "confidence", "gpus", "gpu_uuids", "pids", "users", "job", "summary", "evidence"}
    assert set(sent) >= finding | {"fix", "id", "state", "started_at", "time", "node"}
