import pytest

from gpuwatch.alerts.routing import route
from gpuwatch.config.load import load_settings
from gpuwatch.errors import UserError
from gpuwatch.model.job import Job
from gpuwatch.notify.receivers.registry import receivers_of
from tests.support.alerts import make_alert, node_down, settings_from
from tests.support.system import ROOT

CONFIG = """
slack.webhook = "https://slack.example/a"
alertmanager.url = "http://am1.example http://am2.example"

[[notify.channels]]
name = "ops"
webhook = "https://slack.example/b"

[[notify.routes]]
nodes = ["test-*"]
to = []

[[notify.routes]]
severities = ["critical"]
kinds = ["hardware_fault"]
to = ["ops", "alertmanager"]

[[notify.routes]]
users = ["user2"]
to = ["ops"]
digest = true

[[notify.routes]]
accounts = ["vision"]
to = ["ops"]
digest = false
"""
ALERTMANAGERS = {"alertmanager": "at_once", "alertmanager-2": "at_once"}


@pytest.mark.parametrize(
    ("alert", "paces"),
    [
        (make_alert(), {"slack": "at_once", **ALERTMANAGERS}),
        (make_alert(severity="info"), {}),
        (make_alert("hardware_fault", severity="critical"), {"ops": "at_once", **ALERTMANAGERS}),
        (make_alert("hardware_fault", severity="critical", node="test-1"), {}),
        (make_alert("hardware_fault"), {"slack": "at_once", **ALERTMANAGERS}),
        (make_alert(users=("user1", "user2")), {"ops": "digest"}),
        (make_alert("idle_holder"), {"slack": "digest", **ALERTMANAGERS}),
        (make_alert("idle_holder", severity="critical"), {"slack": "at_once", **ALERTMANAGERS}),
        (make_alert("idle_holder", job=Job(kind="slurm", id="1", account="vision")), {"ops": "at_once"}),
        (make_alert(job=Job(kind="kubernetes", id="vision/a", namespace="vision")), {"ops": "at_once"}),
    ],
)
def test_the_first_matching_route_decides(tmp_path, alert, paces):
    settings = settings_from(tmp_path, CONFIG)
    assert (
        route(alert, settings.notify, [receiver.route_target for receiver in receivers_of(settings).values()]) == paces
    )


@pytest.mark.parametrize(
    ("toml", "complaint"),
    [
        ('[[notify.routes]]\nto = ["slak"]', "did you mean slack"),
        ('[[notify.routes]]\nkinds = ["oom-risk"]', "did you mean oom_risk"),
        ('[[notify.routes]]\nseverities = ["info"]', "severities"),
        ('[[notify.channels]]\nname = "ops"', "webhook or webhook_file is needed"),
        ('[[notify.channels]]\nname = "slack"\nwebhook = "https://a.example"', "a name of their own"),
        ('notify.digest_at = "9am"', "notify.digest_at must be a time of day"),
        ('slack.members = { user1 = "@user1" }', "member id"),
        ('slack.webhook = "hooks.example/s3cret"', "slack.webhook must be a URL"),
        ('alertmanager.url = "http://a.example s3cret.example"', "alertmanager.url must be a URL"),
    ],
)
def test_a_mistake_in_the_settings_is_named_without_the_secret(tmp_path, toml, complaint):
    with pytest.raises(UserError, match=complaint) as error:
        settings_from(tmp_path, toml)
    assert "s3cret" not in str(error.value)


def test_a_webhook_file_that_a_user_may_not_read_does_not_break_their_commands(tmp_path):
    (tmp_path / "config.toml").write_text('slack.webhook_file = "out-of-reach"')
    assert load_settings(tmp_path / "config.toml", need_secrets=False).notify.group_wait == 10


def test_the_manuals_routes_load_and_do_what_it_says(tmp_path):
    example = (ROOT / "docs/alerts.md").read_text().split("```toml\n")[1].split("```")[0]
    for name in ("slack-webhook", "slack-ops"):
        (tmp_path / name).write_text("https://slack.example/a\n")
    settings = settings_from(tmp_path, example.replace("/etc/gpuwatch/", ""))
    targets = [receiver.route_target for receiver in receivers_of(settings).values()]
    teaching = make_alert(job=Job(kind="slurm", id="1", account="teaching"))
    paces = [route(alert, settings.notify, targets) for alert in (node_down("test-1"), node_down("n1"), teaching)]
    assert paces == [{}, {"ops": "at_once"}, {"slack": "digest"}]
