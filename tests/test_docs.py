"""The manual covers every command, setting, metric and kind, and the README's commands work."""

import importlib
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import click
import pytest

from gpuwatch.cli.main import COMMANDS
from gpuwatch.config.load import load_settings
from gpuwatch.config.schema import keys_of
from gpuwatch.config.settings import Settings
from gpuwatch.model.kinds import KINDS, LIVE_KINDS
from scripts import reference
from tests.nvml_stub.node import StubNode, read_recording
from tests.support.daemons import HURRIED, Daemon
from tests.support.promql_servers import has_results
from tests.support.system import RECORDINGS, ROOT, free_port, need_program, wait_for

PAGES = {path: path.read_text() for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}


def page(name):
    return PAGES[ROOT / "docs" / name]


def test_the_generated_reference_is_current():
    assert [path.name for path, text in reference.pages().items() if PAGES[path] != text] == [], "run `make docs`"


def test_every_setting_says_what_it_does():
    sections = [key.type for key in keys_of(Settings).values()]
    sections += [key.table for section in sections for key in keys_of(section).values() if key.table]
    assert [key.name for section in sections for key in keys_of(section).values() if not key.description] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_and_flag_is_documented(name):
    command = importlib.import_module(f"gpuwatch.cli.{name}").command
    parts = {f"{name} {key}": part for key, part in getattr(command, "commands", {}).items()} or {name: command}
    shared = page("commands.md").partition("\n## ")[0]
    for words, part in parts.items():
        usage = re.search(rf"^gpuwatch {words}\b.*(\n .*)*", page("commands.md"), re.M)
        assert usage, words
        flags = {option.opts[0] for option in part.params if isinstance(option, click.Option)}
        assert flags <= set(re.findall(r"--[a-z-]+", usage[0] + shared)), words
        assert set(re.findall(r"--[a-z][a-z-]+", usage[0])) <= flags, words


def test_every_kind_is_documented():
    headings = " ".join(re.findall(r"^## .*", page("findings.md"), re.M))
    assert [kind for kind in LIVE_KINDS if kind not in headings] == []
    assert [kind for kind in KINDS.keys() - LIVE_KINDS.keys() if f"`{kind}`" not in page("findings.md")] == []


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    for path, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            linked = (path.parent / target).resolve() if target else path
            assert linked.exists(), f"{path.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", PAGES[linked], re.M)
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], path.name
    assert [path.name for path in PAGES if path.parent != ROOT and path.name not in PAGES[ROOT / "README.md"]] == []


def test_every_config_example_loads(tmp_path):
    examples = [example for text in PAGES.values() for example in re.findall(r"```toml\n(.*?)```", text, re.S)]
    assert examples
    for example in examples:
        (tmp_path / "config.toml").write_text(example)
        load_settings(tmp_path / "config.toml", need_secrets=False)


@pytest.mark.parametrize(("init_error", "mode"), [(0, "live"), (9, "demo")])
def test_make_run_serves_this_machines_gpus_or_else_a_marked_demo(tmp_path, init_error, mode):
    recipe = subprocess.run(["make", "--dry-run", "run"], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    script = ROOT / recipe.split(".venv-run/bin/python")[-1].split()[0]
    header, frames = read_recording(RECORDINGS / "placement/ddp.jsonl.gz")
    with StubNode(header, frames) as node:
        node.show(frames[0], init_error)
        env = node.env | {"GPUWATCH_LISTEN": f"127.0.0.1:{free_port()}"}
        with Daemon("run", tmp_path, env=env, command=[sys.executable, script]) as daemon:
            assert daemon.json("/api/v1/session")["mode"] == mode
    assert ("DEMO" in daemon.log) == (mode == "demo")


def test_the_readmes_hub_agent_and_prometheus_bring_an_alert_to_slack_and_to_prometheus(tmp_path, slack):
    hub, agent, prometheus = (f"127.0.0.1:{free_port()}" for _ in range(3))
    config = shutil.copytree(ROOT / "deploy/prometheus", tmp_path / "prometheus") / "local.yml"
    config.write_text(config.read_text().replace("127.0.0.1:9481", hub).replace("15s", "1s"))
    script = re.findall(r"```bash\n(.*?)```", PAGES[ROOT / "README.md"], re.S)[-1]
    for written, ours in {
        "https://hooks.slack.com/services/...": slack.url,
        "127.0.0.1:9481": hub,
        "127.0.0.1:9090": prometheus,
        "deploy/prometheus/local.yml": str(config),
    }.items():
        assert written in script
        script = script.replace(written, ours)
    programs = [Path(sys.executable).parent, Path(need_program("prometheus")).parent, os.environ["PATH"]]
    env = os.environ | HURRIED | {"PATH": os.pathsep.join(map(str, programs)), "TMPDIR": str(tmp_path)}
    env["GPUWATCH_CONFIG"] = str(tmp_path / "config.toml")
    (tmp_path / "config.toml").write_text(f'hub.listen = "{hub}"\nagent.listen = "{agent}"')
    with ExitStack() as terminals:
        for line in script.splitlines():
            shell = subprocess.Popen(["bash", "-c", line], cwd=ROOT, env=env, start_new_session=True)
            terminals.enter_context(shell)
            terminals.callback(os.killpg, shell.pid, signal.SIGTERM)
        assert "darknet" in slack.wait_for(1)[0].text
        wait_for(lambda: has_results(f"http://{prometheus}", 'ALERTS{kind="stray_context"}'))
