from contextlib import closing

import pytest

from gpuwatch.cli.client import HUB_FIRST, Unreachable, connect
from gpuwatch.daemon.discovery import AddressFile, RunningDaemon


def test_a_daemon_is_found_once_its_note_can_be_written_and_no_other_is_taken_for_it(tmp_path):
    folder = tmp_path / "data"
    with closing(AddressFile(RunningDaemon("agent", "http://127.0.0.1:9", folder))) as address_file:
        address_file.write()
        with pytest.raises(Unreachable, match="no running agent or hub is found in"):
            connect(None, str(folder))
        folder.mkdir()
        address_file.write()
        assert connect(None, str(folder)).url == "http://127.0.0.1:9"
    assert not list(folder.iterdir())


def test_a_data_folder_means_its_own_daemon_and_no_other(tmp_path):
    with closing(AddressFile(RunningDaemon("agent", "http://127.0.0.1:9", tmp_path))) as address_file:
        address_file.write()
        assert connect(None).url == "http://127.0.0.1:9"
        with pytest.raises(Unreachable, match="no running agent or hub is found in"):
            connect(None, str(tmp_path / "other"))


def test_with_no_daemon_in_sight_a_token_is_not_first_offered_to_the_hubs_port_which_anyone_could_hold(monkeypatch):
    monkeypatch.setattr("gpuwatch.cli.client.running_daemons", lambda folders: [])
    assert connect(None, roles=HUB_FIRST)._urls == ["http://127.0.0.1:9480", "http://127.0.0.1:9481"]
    monkeypatch.setenv("GPUWATCH_HUB", "https://hub.example")
    assert connect(None, roles=HUB_FIRST)._urls == ["https://hub.example", "http://127.0.0.1:9480"]
    assert connect(None, roles=["hub"])._urls == ["https://hub.example"]
