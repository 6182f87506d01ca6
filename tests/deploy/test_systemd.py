import os
import re
import subprocess
import sys

import pytest

from tests.nvml_stub.node import StubNode, read_recording
from tests.support.daemons import Daemon
from tests.support.manual import commands
from tests.support.system import GPUWATCH, RECORDINGS, ROOT, need_program, need_root

UNITS = ROOT / "deploy/systemd"


def analyze(*arguments):
    done = subprocess.run([need_program("systemd-analyze"), *arguments], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize(("role", "most_exposure"), [("agent", 35), ("hub", 20)])
def test_systemd_accepts_the_unit_and_rates_it_hardened(tmp_path, role, most_exposure):
    unit = tmp_path / f"gpuwatch-{role}.service"
    text = (UNITS / unit.name).read_text().replace("/opt/gpuwatch/bin/gpuwatch", sys.executable)
    unit.write_text(text)
    assert analyze("verify", "--recursive-errors=no", unit) == (0, "")
    status, report = analyze("security", "--offline=true", f"--threshold={most_exposure}", unit)
    assert status == 0, report

    unit.write_text(text.replace("ProtectSystem", "ProtectSistem"))
    assert analyze("verify", "--recursive-errors=no", unit)[0] != 0


def test_the_manuals_command_makes_the_users_that_the_units_name_on_a_bare_system(tmp_path):
    need_root()
    (tmp_path / "etc").mkdir()
    elsewhere = {
        "/etc/": f"{tmp_path}/etc/",
        "systemd-sysusers": f"{need_program('systemd-sysusers')} --root={tmp_path}",
    }
    subprocess.run(commands("systemd", elsewhere)[0], shell=True, cwd=ROOT, check=True)
    made = set(re.findall(r"^([^:]+):", (tmp_path / "etc/passwd").read_text(), re.M))
    assert made == {re.search("^User=(.*)", unit.read_text(), re.M)[1] for unit in UNITS.glob("*.service")}


@pytest.mark.parametrize(("left_out", "sees_grants"), [(None, True), ("sys_ptrace", False)])
def test_the_agents_capabilities_are_enough_and_needed(tmp_path, left_out, sees_grants):
    need_root()
    names = re.search("^AmbientCapabilities=(.*)", (UNITS / "gpuwatch-agent.service").read_text(), re.M)[1]
    kept = ",".join(f"+{name}" for name in names.lower().replace("cap_", "").split() if name != left_out)
    as_service = [need_program("setpriv"), "--reuid=61234", "--regid=61234", "--clear-groups", "--no-new-privs"]
    as_service += [f"--inh-caps={kept}", f"--ambient-caps={kept}", f"--bounding-set=-all,{kept}"]
    (tmp_path / "data").mkdir()
    os.chown(tmp_path / "data", 61234, 61234)
    with (
        StubNode(*read_recording(RECORDINGS / "placement/darknet.jsonl.gz"), users=True) as node,
        Daemon("agent", tmp_path, "--node", "node-01", env=node.env, command=[*as_service, *GPUWATCH]) as agent,
    ):
        processes = agent.wait_ready().json("/api/v1/nodes/node-01")["report"]["processes"]
    trainers = [process for process in processes if process["name"] == "train.py"]
    assert ["grant" in process for process in trainers] == [sees_grants] * 6
