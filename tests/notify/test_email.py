"""Who is mailed what and how often, through a real SMTP server."""

import gzip
import time

import msgspec
import pytest
from msgspec import structs

from gpuwatch.alerts.mailbox import DAY
from gpuwatch.daemon.summaries import mail_summaries
from gpuwatch.model.batch import INGEST_PATH, Batch, Sender, SpoolRecord
from gpuwatch.model.finding import Bystander, node_finding
from gpuwatch.model.job import Job
from gpuwatch.model.notice import UserRequest
from gpuwatch.model.postmortem import Holder, PostMortem, PostMortemRecord
from gpuwatch.server.cluster import LiveNode
from tests.support.alerts import make_alert, node_down, resolved
from tests.support.app import AS_AGENT, local_app
from tests.support.mail import MailServer
from tests.support.system import RECORDINGS, wait_for


@pytest.fixture
def server():
    with MailServer() as server:
        yield server


@pytest.fixture
def start(open_manager, server):
    quick = {"notify__group_wait": "0.05s", "notify__group_interval": "0"}
    return lambda toml="", **flags: open_manager(toml, **server.flags | quick | flags)


def fire(manager, *alerts):
    manager.update("node1", alerts)
    return alerts[0]


def deliveries(manager, alert):
    return {view.recipient: view for view in manager.detail(alert.id).deliveries}


def settle(manager):
    wait_for(lambda: all(receiver.queued == 0 for receiver in manager.health().destinations))


def slurm(job_id, **fields):
    return Job(kind="slurm", id=job_id, **fields)


def death(job, kind="program_error", user="user1", **fields):
    victim = Holder(pid=7, name="train.py", user=user, job=job, memory_used=None)
    finding = node_finding(kind, "warning", "KeyError: hf_private", ["hf_private"], "Mend hf_private.")
    known = {"id": job.id, "node": "node1", "time": time.time(), "gpu": 0, "gpu_uuid": "GPU-0", "victim": victim}
    known |= {"holders": (), "memory_total": None, "memory_free": None, "likely_cause": "unknown", "evidence": ()}
    known |= {"summary": "train.py failed on GPU 0.", "alert_ids": (), "confirmed": True, "findings": (finding,)}
    return PostMortem(**known | fields)


def test_owners_get_their_own_alerts_and_of_the_machines_only_what_hit_them(start, server):
    manager = start('email.addresses = { user3 = "third@example.org" }')
    hit = tuple(Bystander(user=f"user{n}", job=slurm(f"90{n}"), pids=(n,)) for n in (2, 3))
    pod = Job(kind="kubernetes", id="research/a", namespace="research")
    in_pod = Bystander(user="research", job=pod, pids=())
    fault = {"job": None, "severity": "critical", "fix": "Run `nvidia-smi -r`.", "at_risk": (*hit, in_pod)}
    manager.update(None, [node_down("node2")])
    own = fire(
        manager,
        make_alert(at_risk=(Bystander(user="user4", job=slurm("5"), pids=()),)),
        make_alert("hardware_fault", gpu=1, users=("user2", "user3"), **fault),
        make_alert("monitor_blind", gpu=2, job=None, users=("user5",)),
        make_alert(gpu=3, job=pod, users=("research",)),
        make_alert(gpu=4, job="6", users=("root",)),
        make_alert(gpu=5, job="7", users=("user6",), severity="info"),
    )
    settle(manager)
    assert sorted(mail["To"] for mail in server.mails) == [f"{to}@example.org" for to in ("third", "user1", "user2")]
    assert server.to("user1")[0]["Subject"] == "[gpuwatch] Stray context on node1, GPU 0"
    assert "CUDA_VISIBLE_DEVICES=6,7" in server.to("user1")[0].text
    text = server.to("user2")[0].text
    assert "slurm job 902" in text and not any(other in text for other in ("user3", "903", "nvidia-smi", "research"))

    fire(manager, resolved(own))
    assert manager.health().destinations[0].queued == 0
    assert deliveries(manager, own)["user1"].reason == "first_notification"


@pytest.mark.parametrize("reply", ["550 No such user", "450 Greylisted"])
def test_a_refused_address_delays_nobody_else_even_in_one_alert(start, server, reply):
    manager, server.replies["user1@example.org"] = start(), reply
    shared = fire(manager, make_alert(users=("user1", "user2")))
    server.wait_for("user2")
    wait_for(lambda: [view.status for view in deliveries(manager, shared).values()] == ["refused", "delivered"])
    fire(manager, make_alert(job="42", users=("user3",)))
    server.wait_for("user3")
    assert f"user1@example.org ({reply[4:]})" in manager.health().destinations[0].last_error

    server.replies.clear()
    manager.retry("email")
    settle(manager)
    assert [len(server.to(user)) for user in ("user1", "user2", "user3")] == [1, 1, 1]


def test_mail_outlasts_an_outage_and_a_restart(open_manager):
    server = MailServer()
    manager = open_manager(**server.flags)
    fire(manager, make_alert())
    manager.queue_failure_notices([death(slurm("9"), user="user2")])
    assert "connection refused" in wait_for(lambda: manager.health().destinations[0].last_error)
    manager.stop()
    with server:
        settle(open_manager(**server.flags))
    assert [len(server.to(user)) for user in ("user1", "user2")] == [1, 1]


def test_the_daily_limit_keeps_room_for_what_matters_and_outlasts_a_restart(start, server):
    manager, jobs = start(), iter(range(100))

    def reason_for(kind, **fields):
        alert = fire(manager, make_alert(kind, job=str(next(jobs)), **fields))
        wait_for(lambda: deliveries(manager, alert)["user1"].reason not in ("group_wait", "queued"))
        return deliveries(manager, alert)["user1"].reason

    sent, held = "first_notification", "daily_limit"
    assert [reason_for("idle_holder") for _ in range(3)] == [sent, sent, held]
    assert [reason_for("stray_context") for _ in range(2)] == [sent, held]
    assert "Idle process" in server.to("user1")[2].text  # what was held goes along with the next mail
    manager.stop()
    manager = start()
    assert reason_for("stray_context") == held
    manager.queue_failure_notices([death(slurm("900"))])
    assert "failed" in server.wait_for("user1", 4)["Subject"]
    settle(manager)
    assert [reason_for("oom_risk", severity="critical") for _ in range(2)] == [sent, held]
    assert len(server.mails) == 5

    manager.stop()
    start(clock=lambda: time.time() + DAY + 1)
    assert "Memory about to run out" in server.wait_for("user1", 6)["Subject"]


def test_two_accounts_of_one_person_share_a_limit(start, server):
    manager = start('email.addresses = { user2 = "user1@example.org" }', email__max_per_day=1)
    fire(manager, make_alert())
    settle(manager)
    second = fire(manager, make_alert(job="42", users=("user2",)))
    assert deliveries(manager, second)["user2"].reason == "daily_limit"


def test_the_same_news_again_waits_for_the_digest(start, server):
    manager = start()
    fire(manager, make_alert(job=slurm("41", array_id="40_1")))
    settle(manager)
    sibling = fire(manager, make_alert(job=slurm("42", array_id="40_2")))
    assert deliveries(manager, sibling)["user1"].reason == "daily_digest"


def test_a_failure_is_one_mail_with_the_best_account_and_no_log_text(start, server):
    manager, job = start(notify__group_wait="0.3s"), slurm("41")
    first = death(job)
    better = structs.replace(first, revision=1, findings=death(job, "oom_host").findings)
    timed_out = death(job, "collective_timeout", id="other", node="node2", secondary=True)
    pod = Job(kind="kubernetes", id="research/a", namespace="research")
    untold = death(slurm("42"), confirmed=False), death(pod, user="research"), death(slurm("43"), time=1e9)
    manager.queue_failure_notices([timed_out, first, better, first, *untold])
    settle(manager)
    (mail,) = server.mails
    assert mail["Subject"] == "[gpuwatch] train.py (slurm job 41) failed: Host memory ran out"
    assert "gpuwatch report --job 41" in mail.text and "https://gpus.example/watch/jobs/41" in mail.html
    assert "gpuwatch explain LOG" in mail.text
    assert "hf_private" not in mail.text + mail.html + manager.messages()[0].text

    manager.stop()
    manager = start()
    manager.queue_failure_notices([structs.replace(better, revision=2)])
    assert manager.health().destinations[0].queued == 0 and len(server.mails) == 1


def test_the_failure_of_the_next_run_on_the_same_address_and_port_is_mailed_too(start, server):
    def run(name):
        return Job(kind="torchrun", id=name, group="node1:29500")

    manager = start()
    manager.queue_failure_notices([death(run("a"))])
    settle(manager)
    later = time.time() + 3600
    manager.queue_failure_notices(
        [death(run("b"), "oom_host"), death(run("c"), "oom_host", time=later, secondary=True)]
    )
    assert manager.health().destinations[0].queued == 0
    manager.queue_failure_notices([death(run("d"), "oom_host", time=later)])
    assert "Host memory ran out" in server.wait_for("user1", 2)["Subject"]


def test_a_hub_mails_what_its_agents_push(tmp_path, configure, server):
    with local_app(tmp_path, configure(**server.flags), role="hub") as hub:
        record = SpoolRecord(postmortems=(PostMortemRecord(death(slurm("9"), user="user2", time=hub.now), b""),))
        batch = Batch(
            sender=Sender(node="node1", agent_id="a", version="0"),
            sent_at=hub.now,
            firing=(make_alert("low_utilization", started_at=hub.now),),
            spool_records=(msgspec.Raw(msgspec.msgpack.encode(record)),),
        )
        hub.client.post(INGEST_PATH, data=gzip.compress(msgspec.msgpack.encode(batch)), headers=AS_AGENT)
        hub.now += 1
        assert "low_utilization" in server.wait_for("user1").text and "failed" in server.wait_for("user2")["Subject"]


def test_opting_out_drops_what_waits_and_lasts_until_the_user_opts_in(start, server):
    def choose(wants_mail, at):
        manager.take_request(UserRequest(node="node1", user="user1", time=at, wants_mail=wants_mail))

    manager = start(notify__group_wait="1h")
    fire(manager, make_alert())
    manager.queue_failure_notices([death(slurm("9"))])
    assert manager.health().destinations[0].queued == 2
    choose(False, at=20)
    choose(True, at=10)  # an older choice, from another node's spool
    manager.stop()
    manager = start(clock=lambda: time.time() + 1000 * DAY)
    assert manager.health().destinations[0].queued == 0 and not server.mails
    choose(True, at=30)
    assert "Stray context" in server.wait_for("user1")["Subject"]


def test_preview_needs_no_server_and_spends_none_of_the_limit(open_manager, start, server):
    manager = open_manager(email__domain="example.org", notify__preview=True, email__max_per_day=1)
    fire(manager, make_alert())
    settle(manager)
    assert ("email", "user1", "preview") in [(one.destination, one.recipient, one.status) for one in manager.messages()]
    manager.stop()
    start(email__max_per_day=1)
    server.wait_for("user1")


def test_routes_can_keep_an_alert_from_its_owner(start):
    manager = start('[[notify.routes]]\nkinds = ["stray_context"]\nto = ["slack"]')
    assert deliveries(manager, fire(manager, make_alert()))[None].reason == "no_route"


def test_a_slack_channel_called_email_still_gets_only_what_is_routed_to_it(open_manager, hook):
    channel = f'[[notify.channels]]\nname = "email"\nwebhook = "{hook.url}"\n'
    manager = open_manager(channel + '[[notify.routes]]\nkinds = ["oom_risk"]\nto = ["email"]')
    assert deliveries(manager, fire(manager, make_alert()))[None].reason == "no_route"
    assert deliveries(manager, fire(manager, make_alert("oom_risk")))[None].destination == "email"


@pytest.mark.parametrize(("min_gpu_hours", "is_large"), [(0.001, True), (24, False), (0, False)])
def test_a_large_job_gets_one_summary_once_it_has_ended(tmp_path, configure, server, min_gpu_hours, is_large):
    routes = "[[notify.routes]]\nto = []"  # so that no alert is mailed
    with local_app(tmp_path, configure(routes, **server.flags, email__summary_gpu_hours=min_gpu_hours)) as local:
        state = local.state

        def queued_after(seconds):
            local.now += seconds
            mail_summaries(state.alerts, state.history, state.cluster, state.settings.value, local.now)
            return state.alerts.health().destinations[0].queued

        local.play(RECORDINGS / "placement/darknet.jsonl.gz", seconds=40)
        (node,) = state.cluster.nodes()
        user, job = next((process.user, process.job) for process in node.report.processes if process.user != "root")
        assert queued_after(0) == queued_after(600) == 0  # the node still shows it running
        state.cluster.put(LiveNode(node.name, None))
        assert queued_after(0) == 0  # the node is silent, so nobody knows
        state.cluster.put(LiveNode(node.name, structs.replace(node.report, processes=(), reservations=())))
        assert bool(queued_after(0)) == is_large
        if is_large:
            local.now += 1
            settle(state.alerts)
            verdict = local.client.get("/api/v1/usage/job", query_string={"id": job.run}).json["verdict"]
            (mail,) = server.to(user)
            assert verdict in mail.text and "Peak memory" in mail.text
            assert queued_after(60) == 0
