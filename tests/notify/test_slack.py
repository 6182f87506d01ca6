import json
import re
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs
from slack_sdk.errors import SlackObjectFormationError
from slack_sdk.models.blocks import Block

from gpuwatch.alerts.record import Event
from gpuwatch.model.finding import Bystander
from gpuwatch.model.job import Job
from gpuwatch.model.kinds import LIVE_KINDS
from gpuwatch.notify.notification import compose, note, trial_notification
from gpuwatch.notify.receivers.slack import slack_message
from gpuwatch.text import GIB
from tests.support.alerts import make_alert, node_down, resolved

BASE = "https://gpus.example"
NOW = 1_800_000_000
EVENTS = get_args(Event)


def message(event, alerts, members=None):
    return slack_message(compose(event, alerts, BASE, NOW), members or {})


def texts(payload):
    for block in payload["blocks"]:
        yield from block.get("elements") or [block["text"]]


def shown(payload):
    return "\n".join(text["text"] for text in texts(payload))


def assert_is_block_kit(payload):
    """slack_sdk drops what it does not know, so each block must also come back from its model unchanged."""
    for block in payload["blocks"]:
        model = Block.parse(block)
        assert model is not None and model.to_dict() == block  # to_dict validates


def stall_across_nodes():
    alert = make_alert("stalled_job", "node3", summary="Job 41 is waiting for rank 9 on node3.", started_at=NOW - 90)
    return structs.replace(alert, source="hub", nodes=("node1", "node2", "node3"))


def assert_within_limits(payload):
    assert_is_block_kit(payload)

    def length(text):
        return len(text.encode("utf-16-le")) // 2

    assert 0 < length(payload["text"]) <= 4000
    assert len(payload["blocks"]) <= 50
    assert length(payload["blocks"][0]["text"]["text"]) <= 150
    assert all(0 < len(block["elements"]) <= 10 for block in payload["blocks"] if block["type"] == "context")
    assert all(text["text"].strip() and length(text["text"]) <= 3000 for text in texts(payload))
    assert length(shown(payload)) <= 40_000


@pytest.mark.parametrize("event", EVENTS)
def test_every_kind_of_alert_message_is_block_kit(event):
    alerts = [stall_across_nodes(), node_down("node9"), *(make_alert(kind) for kind in LIVE_KINDS)]
    if event in ("resolved", "missed"):
        alerts = list(map(resolved, alerts))
    for some in (alerts, *([alert] for alert in alerts)):
        assert_within_limits(message(event, some, {"user1": "U01"}))
        assert_within_limits(slack_message(compose(event, some, None, NOW), {}))


def test_announcements_and_the_test_message_are_block_kit():
    for notification in (note("Usage", ["user1: 8 h"], NOW), note("Usage", [], NOW), trial_notification("node1", NOW)):
        assert_within_limits(slack_message(notification, {}))


@pytest.mark.parametrize(
    "block",
    [
        {"type": "header", "text": {"type": "plain_text", "text": "x" * 151}},
        {"type": "section", "text": {"type": "mrkdwn", "text": "x" * 3001}},
        {"type": "section", "text": {"type": "mrkdwn", "text": "x"}, "colour": "red"},
        {"type": "context", "elements": [{"type": "mrkdwn", "text": "x"}] * 11},
        {"type": "paragraph"},
    ],
)
def test_the_block_kit_check_catches_a_bad_block(block):
    with pytest.raises((SlackObjectFormationError, AssertionError)):
        assert_is_block_kit({"blocks": [block]})


def test_the_hubs_alert_about_a_whole_job_leads_its_group_and_names_the_nodes():
    own = make_alert("stalled_job", gpus=(0, 1), started_at=NOW)
    assert "Job 41 is waiting for rank 9 on node3." in shown(message("reminder", [own, stall_across_nodes()]))
    text = shown(message("firing", [stall_across_nodes()]))
    assert "on node3, GPU 0\n" in text and "across node1, node2 and node3" in text


def test_a_fault_names_the_jobs_that_it_hit_even_once_it_is_over():
    victim = Bystander(user="user2", job=Job(kind="slurm", id="382110"), pids=(77,))
    alert = make_alert("hardware_fault", at_risk=(victim,))
    for event, sent in (("firing", alert), ("resolved", resolved(alert))):
        assert "Jobs hit: user2's slurm job 382110 (pid 77)." in shown(message(event, [sent]))


def test_a_message_says_what_whose_who_is_at_risk_and_the_fix():
    victim = Bystander(user="user2", job=None, pids=(77,), memory_used=30 * GIB)
    alert = make_alert(started_at=NOW - 10, summary="darknet holds 410 MiB on GPU 0.", at_risk=(victim,))
    assert shown(message("firing", [alert], {"user1": "U01"})).splitlines() == [
        "🟠 Stray context on node1, GPU 0",
        "darknet holds 410 MiB on GPU 0.",
        "• It holds 410 MiB.",
        "At risk: user2's job (pid 77, 30 GiB).",
        "<@U01> *Fix:* Run it with `CUDA_VISIBLE_DEVICES=6,7` and `-gpus 0,1`.",
        "warning · user1 · slurm job 41 · pid 4200",
        f"<{BASE}/alerts/{alert.id}|Open the alert>",
    ]


def test_a_late_alert_says_that_it_is_over_and_mentions_nobody():
    text = shown(message("missed", [resolved(make_alert(started_at=NOW - 7200), after=600)], {"user1": "U01"}))
    assert "Fired and resolved: Stray context" in text and "lasted 10 min · ended 1.8 h ago" in text
    assert "<@" not in text and "Fix" not in text


def test_a_dark_rack_is_one_section_that_names_its_nodes():
    payload = message("firing", [node_down(f"rack3-{n:02}") for n in range(12)])
    assert "12 nodes" in payload["blocks"][0]["text"]["text"]
    assert all(f"rack3-{n:02}" in shown(payload) for n in range(12))
    assert len(payload["blocks"]) <= 4


def test_a_summary_says_which_of_a_jobs_nodes_it_is_about():
    alerts = [make_alert(node=f"node{n}", gpu=n, started_at=NOW - n, summary=f"GPU {n} is taken.") for n in range(3)]
    alerts.append(make_alert(node="node7", gpu=7, severity="critical", summary="GPU 7 is taken."))
    assert shown(message("firing", alerts)).splitlines()[1:4] == [
        "On node7: GPU 7 is taken.",
        "• It holds 410 MiB.",
        "4 alerts like this, on node0, node1, node2 and node7.",
    ]


def test_unlike_faults_of_one_kind_are_each_described():
    lost = make_alert("hardware_fault", "node1", job=None, severity="critical", summary="GPU 0 is lost.", evidence=())
    worn = make_alert("hardware_fault", "node2", job=None, summary="GPU 0 has remapped rows.")
    text = shown(message("firing", [worn, lost]))
    assert "On node1: GPU 0 is lost.\nOn node2: GPU 0 has remapped rows.\n" in text and "like this" not in text


def test_a_digest_gives_the_fix_for_the_worst_of_each_kind():
    holders = [make_alert("idle_holder", job=str(n), wasted_bytes=n, fix=f"End job {n}.") for n in (1, 3, 2)]
    text = shown(message("digest", [*holders, make_alert("idle_allocation", fix="Give it back.")]))
    assert re.findall(r"\*Fix:\* (.*)", text) == ["End job 3.", "Give it back."]


def test_in_a_storm_the_worst_comes_first_and_the_rest_is_counted():
    strays = [make_alert(node=f"node{n}", job=str(n)) for n in range(5000)]
    payload = message("firing", [*strays, make_alert("oom_risk", node="node9", severity="critical")])
    assert_within_limits(payload)
    assert shown(payload).startswith("🔴 5001 alerts on 5000 nodes\n🔴 Memory about to run out on node9, GPU 0\n")
    assert "And 4996 more: Stray context (4996)." in shown(payload)


PIECES = [
    "<!channel>",
    "<@U01>",
    "<https://evil.example|here>",
    "`",
    "*",
    "&",
    "\n",
    "\x1b",
    "\udc80",
    "😀" * 2000,
    " ",
]


@pytest.mark.parametrize("event", EVENTS)
@given(text=st.lists(st.sampled_from(PIECES), max_size=6).map("".join), count=st.sampled_from([1, 13]))
def test_whatever_users_write_stays_text_and_within_the_limits(event, text, count):
    fields = {"summary": text, "fix": text, "evidence": (text,) * 9, "users": (text,), "node": text or "node1"}
    alerts = [make_alert(text + "k", job=Job(kind="slurm", id=f"{text}{n}"), **fields) for n in range(count)]
    for payload in (message(event, alerts), slack_message(note(f"Usage {text}", [text] * 50, NOW), {})):
        assert_within_limits(payload)
        markup = re.findall(r"<[!@#h][^>]*>", json.dumps(payload))
        assert all(re.fullmatch(rf"<{BASE}/alerts/?\w*\|[\w ]+>", link) for link in markup)
        assert all(text["verbatim"] for text in texts(payload) if text["type"] == "mrkdwn")


def test_code_in_a_fix_can_be_copied_and_the_rest_is_not_formatted():
    text = shown(message("firing", [make_alert(fix="Run `a_b *.py 2>&1` for *my* job_name.")]))
    assert "`a_b *.py 2&gt;&amp;1`" in text and "job_name" in text and "*my*" not in text
