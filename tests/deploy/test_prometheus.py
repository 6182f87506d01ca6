"""The shipped scrape config, rules and dashboards, against a real Prometheus that scrapes a real agent."""

import json
import re
import shutil
import string
import subprocess
from functools import partial

import msgspec
import pytest
import urllib3

from tests.collect import sysfs
from tests.nvml_stub.node import StubNode, read_recording
from tests.placement.pods import three_teams
from tests.support.daemons import HURRIED, Daemon
from tests.support.distributed import write_recording
from tests.support.promql_servers import has_results, promql_server
from tests.support.system import RECORDINGS, ROOT, free_port, need_program, wait_for

DASHBOARDS = {path.stem: json.loads(path.read_text()) for path in (ROOT / "deploy/grafana/dashboards").glob("*.json")}
VARIABLES = {"node": "node-01", "gpu": ".*", "user": ".*", "instance": ".*", "__range": "1h", "__rate_interval": "1m"}
PICKED = '{instance=~"$instance", gpu=~"$gpu"}'
# What the eight panels of Grafana dashboard 12239 ask.
DCGM_QUERIES = [
    *(f"DCGM_FI_{name}{PICKED}" for name in ("DEV_GPU_TEMP", "DEV_POWER_USAGE", "DEV_GPU_UTIL", "DEV_FB_USED")),
    f"avg(DCGM_FI_DEV_GPU_TEMP{PICKED})",
    f"sum(DCGM_FI_DEV_POWER_USAGE{PICKED})",
    f"DCGM_FI_DEV_SM_CLOCK{PICKED} * 1000000",
    f"DCGM_FI_PROF_PIPE_TENSOR_ACTIVE{PICKED}",
]


def queries_of(dashboard):
    yield from (target["expr"] for panel in dashboard["panels"] for target in panel["targets"])
    yield from (annotation["expr"] for annotation in dashboard["annotations"]["list"])
    for variable in dashboard["templating"]["list"]:
        # Grafana's own function, which is not PromQL: ask for the series that have the label.
        if picker := re.fullmatch(r"label_values\((\w+)(?:\{(.*)\})?, (\w+)\)", variable["query"]):
            metric, matchers, label = picker.groups("")
            yield f'{metric}{{{label}!="", {matchers}}}'


def filled_in(query, **chosen):
    return string.Template(query).substitute(VARIABLES, **chosen)


def test_the_rules_do_what_their_cases_say():
    cases = ROOT / "tests/deploy/rules.test.yml"
    subprocess.run([need_program("promtool"), "test", "rules", cases], check=True)


def test_the_scrape_config_reaches_a_hub_and_its_agent_that_need_a_token(tmp_path):
    token = tmp_path / "read-token"
    token.write_text("a-token-for-reading\n")
    env = {"GPUWATCH_READ_TOKEN_FILE": str(token)}
    config = shutil.copytree(ROOT / "deploy/prometheus", tmp_path / "prometheus") / "prometheus.yml"
    address = f"127.0.0.1:{free_port()}"
    options = [f"--config.file={config}", f"--storage.tsdb.path={config.parent}", f"--web.listen-address={address}"]
    with (
        StubNode(*read_recording(RECORDINGS / "placement/ddp.jsonl.gz")) as node,
        Daemon("hub", tmp_path / "hub", env=env) as hub,
        Daemon("agent", tmp_path / "agent", "--hub", hub.url, env=node.env | env),
    ):
        text = config.read_text().replace("hub:9481", f"127.0.0.1:{hub.port}").replace("15s", "1s")
        config.write_text(text.replace("/run/secrets/gpuwatch-read-token", str(token)))
        with subprocess.Popen([need_program("prometheus"), *options]) as prometheus:
            try:
                for query in ("gpuwatch_cluster_nodes", "node:gpuwatch_gpu_power_watts:sum"):
                    wait_for(partial(has_results, f"http://{address}", query), what=query)
            finally:
                prometheus.kill()


@pytest.mark.parametrize("name", DASHBOARDS)
def test_a_dashboard_declares_the_variables_that_it_uses(name):
    declared = {variable["name"] for variable in DASHBOARDS[name]["templating"]["list"]}
    assert {used for query in queries_of(DASHBOARDS[name]) for used in re.findall(r"\$([a-z]+)", query)} <= declared


@pytest.mark.parametrize("name", DASHBOARDS)
def test_a_bar_has_its_name_and_length_even_when_it_is_alone(name):
    """Grafana hides a lone bar's legend, and scales bars from the smallest value unless told otherwise."""
    bars = [panel["fieldConfig"]["defaults"] for panel in DASHBOARDS[name]["panels"] if panel["type"] == "bargauge"]
    assert [(bar.get("min"), "displayName" in bar) for bar in bars] == [(0, True)] * len(bars)


def test_every_query_of_our_dashboards_and_rules_and_of_dashboard_12239_gets_data(tmp_path, slack):
    header, (frame, *_) = read_recording(RECORDINGS / "placement/darknet.jsonl.gz")
    for gpu in frame["gpus"]:
        gpu |= {"sm_activity": 80, "tensor_activity": 40, "nvlinks_up": 18}
    empty = frame["gpus"][5]
    empty |= {"allocations": [], "memory_used": 0, "memory_free": empty["memory_total"], "utilization": 0}
    env = HURRIED | {"GPUWATCH_METRICS_DCGM": "true", "GPUWATCH_SLACK_WEBHOOK": slack.url}
    sysfs.port(tmp_path / "sys", "mlx5_0")
    env["GPUWATCH_COLLECT_SYSFS"] = str(tmp_path / "sys")
    rules = (ROOT / "deploy/prometheus/gpuwatch.rules.yml").read_text()
    with (
        StubNode(header, [frame]) as node,
        Daemon("hub", tmp_path / "hub") as hub,
        Daemon("agent", tmp_path / "agent", "--node", "node-01", "--hub", hub.url, env=node.env | env) as agent,
        promql_server("prometheus", tmp_path / "prometheus", hub.url) as url,
    ):
        agent.wait_ready()
        frame["gpus"][1]["xids"] = [13]
        node.show(frame)
        ours = [query for name in DASHBOARDS.keys() - {"kubernetes"} for query in queries_of(DASHBOARDS[name])]
        for query in map(filled_in, [*ours, *DCGM_QUERIES, *re.findall(r"(?<![:\w])gpuwatch_\w+", rules)]):
            wait_for(partial(has_results, url, query), what=query)

        def first_value(query):
            answer = urllib3.request("GET", f"{url}/api/v1/query", fields={"query": filled_in(query, gpu="0")})
            return float(answer.json()["data"]["result"][0]["value"][1])

        card = frame["gpus"][0]
        heat, power = card["temperature_celsius"], card["power_watts"]
        assert list(map(first_value, DCGM_QUERIES)) == [
            heat, power, card["utilization"], card["memory_used"] >> 20, heat, power, card["sm_clock_mhz"] * 1e6, 0.4,
        ]  # fmt: skip


def test_every_query_of_the_kubernetes_dashboard_gets_data(tmp_path):
    recording = write_recording(tmp_path / "pods.jsonl", 1, msgspec.to_builtins(three_teams().snapshots(2000, 50)))
    with (
        Daemon("replay", tmp_path / "replay", recording, "--serve") as replay,
        promql_server("prometheus", tmp_path / "prometheus", target=f"127.0.0.1:{replay.port}") as url,
    ):
        for query in queries_of(DASHBOARDS["kubernetes"]):
            wait_for(partial(has_results, url, filled_in(query, namespace=".+", workload="llama")), what=query)
