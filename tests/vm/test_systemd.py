"""Both units on one machine."""

import json

import pytest

from tests.support.manual import commands
from tests.vm.daemons import TOKENS, UNITS, Daemon, install_unit, journal, units_removed_afterwards
from tests.vm.guest import UUIDS


@pytest.fixture(scope="module")
def hub(guest):
    ingest = {"GPUWATCH_INGEST_TOKEN": TOKENS["GPUWATCH_INGEST_TOKEN"]}
    with units_removed_afterwards(guest):
        start_hub = install_unit(guest, "hub", GPUWATCH_LISTEN="0.0.0.0:9481", **TOKENS)
        start_agent = install_unit(guest, "agent", GPUWATCH_HUB="http://127.0.0.1:9481", **ingest)
        guest.run(start_hub, "systemctl reload gpuwatch-hub", start_agent, "systemctl reload gpuwatch-agent")
        yield Daemon(guest, "127.0.0.1:9481")


def test_the_guest_is_the_system_that_it_is_meant_to_be_and_doctor_finds_its_gpus(guest):
    facts = guest.run("stat --file-system --format %T /sys/fs/cgroup", "cat /sys/module/apparmor/parameters/enabled")
    assert facts.split() == ["cgroup2fs", "Y"]
    assert "H100" in guest.run(commands("Install and deploy")[-1])


def test_a_reload_just_after_the_start_reloads(guest, hub):
    for unit in UNITS.split():
        guest.wait(f"{unit} to reload", lambda unit=unit: "reloaded the settings" in journal(guest, unit))
    assert guest.run(f"systemctl is-active {UNITS}").split() == ["active", "active"]


def test_the_agent_has_the_device_files_made_and_sees_another_users_grant(guest, hub):
    guest.run("test -c /dev/nvidiactl")
    pid = guest.start_as("user1", "sleep 3000", CUDA_VISIBLE_DEVICES="1", LOCAL_RANK="0")
    guest.show_gpus([], [pid])
    process = hub.process(pid, lambda process: "grant" in process and "user" in process)
    assert (process["user"], process["grant"]["gpu_uuids"], process["local_rank"]) == ("user1", [UUIDS[1]], 0)


def test_an_xid_in_the_kernels_log_reaches_the_hub(guest, hub):
    # The agent ignores what user space writes to the log, so a firewall rule makes the kernel write the line.
    rule = 'udp dport 9 limit rate 1/hour burst 1 packets log prefix "NVRM: Xid (PCI:0000:12:00): 48, DBE "'
    table = f"table ip xid {{ chain out {{ type filter hook output priority 0; {rule}; }}; }}"
    guest.run("nft --file -", "echo > /dev/udp/127.0.0.1/9", "nft delete table ip xid", input=table)
    assert hub.alert("hardware_fault", "Xid 48")["gpus"] == [2]


def test_roots_commands_need_no_token(guest, hub):
    guest.run("gpuwatch silence add --node node-01 --reason 'driver upgrade'")
    assert [silence["reason"] for silence in hub.get("silences")["silences"]] == ["driver upgrade"]


def test_a_reload_applies_the_config_file(guest, hub):
    guest.write("/etc/gpuwatch/config.toml", "[collect]\nhide_arguments = true\n")
    pid = guest.start_as("user2", "sleep 3001")
    guest.show_gpus([pid])
    hub.process(pid, lambda process: "3001" in process.get("command", ""))
    guest.run(f"systemctl reload {UNITS}")
    hub.process(pid, lambda process: "3001" not in process.get("command", "3001"))


def test_root_has_the_agent_release_the_driver_and_take_it_again(guest, hub):
    def holders():
        pids = "$(cat /sys/fs/cgroup/system.slice/gpuwatch-agent.service/cgroup.procs)"
        return guest.run(f"for pid in {pids}; do grep -l libnvidia-ml /proc/$pid/maps || true; done")

    assert holders()
    guest.run("gpuwatch release")
    assert not holders()
    guest.run("gpuwatch release --end")
    guest.wait("the agent to load the library", holders)


def test_after_a_reboot_both_are_back_with_their_state_and_the_hub_takes_its_agent_at_once(guest, hub):
    guest.show_gpus()
    before = hub.alert("hardware_fault")
    guest.reboot()
    guest.wait("the agent's report", hub.report)
    assert hub.alert("hardware_fault")["id"] == before["id"]
    assert len(hub.get("silences")["silences"]) == 1
    assert "Another agent" not in journal(guest, "gpuwatch-agent")
    assert "Traceback" not in guest.run("journalctl --output cat --unit 'gpuwatch-*'")
    assert json.loads(guest.run("gpuwatch status --json || true"))["totals"]["gpus"] == 4
