"""What is stored since release 0.2.0 must go on being read. `current` is what the next release would pin."""

import shutil

import pytest

from gpuwatch.agent.hub_overrides import HubOverrides
from gpuwatch.server.logouts import Logouts
from gpuwatch.store.folder import set_aside_files
from tests.released.dump import RELEASES, dump_extras, load_databases
from tests.support.alerts import settings_from
from tests.support.app import Local, local_app
from tests.support.mail import MailServer
from tests.support.system import wait_for
from tests.support.used_folder import FILLED_AT

PINNED = {release.name: release / "extras" for release in RELEASES if release.name != "0.1.0"}


@pytest.fixture(scope="module", params=[*PINNED, "current"])
def extras(request, tmp_path_factory):
    if request.param in PINNED:
        return PINNED[request.param]
    folder = tmp_path_factory.mktemp("current")
    dump_extras(folder, folder / "extras")
    return folder / "extras"


def test_cards_maintenance_and_mail(extras, tmp_path, monkeypatch):
    load_databases(extras, tmp_path / "data")
    monkeypatch.setattr(Local, "now", FILLED_AT + 60)
    with MailServer() as mail, local_app(tmp_path, settings_from(tmp_path, **mail.flags)) as local:
        (card,) = local.client.get("/api/v1/cards/1650923001234").json["cards"]
        (window,) = local.client.get("/api/v1/maintenance").json["maintenance"]
        wait_for(lambda: any("It ended" in each.text for each in mail.to("user1")), what="the mail that was pending")
        assert [local.state.alerts.awaits_notice(user, "new") for user in ("user1", "user2")] == [True, False]
        assert "failed" in {message.status for message in local.state.alerts.messages()}
    assert (card["uuid"], [fault["symptoms"] for fault in card["faults"]]) == ("GPU-node1-0", [["xid_48"]])
    assert (window["nodes"], window["reason"], window["state"]) == ("rack3-*", "New switch", "active")
    assert set_aside_files(tmp_path / "data") == []


def test_logouts_and_overrides(extras, tmp_path):
    logouts = Logouts((extras / "logouts.json").read_bytes())
    assert [logouts.has(cookie, FILLED_AT) for cookie in ("ended", "other")] == [True, False]
    shutil.copy(extras / "overrides.json", tmp_path)
    (rule,) = HubOverrides(tmp_path).rules
    assert list(rule.off) == ["idle_holder"]
