"""A real Prometheus or VictoriaMetrics on loopback, which finds agents through a hub."""

import json
import subprocess
from contextlib import contextmanager
from urllib.parse import urlencode
from urllib.request import urlopen

from tests.support.system import free_port, need_program


def _command(program, folder, address):
    config = folder / "scrape.yml"
    if program == "prometheus":
        return [f"--config.file={config}", f"--storage.tsdb.path={folder}", f"--web.listen-address={address}"]
    return [
        f"-promscrape.config={config}",
        f"-storageDataPath={folder}",
        f"-httpListenAddr={address}",
        "-promscrape.httpSDCheckInterval=1s",
        "-search.latencyOffset=1s",
        "-memory.allowedBytes=64MB",
    ]


@contextmanager
def promql_server(program, folder, hub_url=None, target=None):
    """Yields its URL. It scrapes the hub's agents, or else the one host:port in `target`."""
    folder.mkdir()
    discovery = {"url": f"{hub_url}/api/v1/prometheus/targets"}
    discovery |= {"refresh_interval": "1s"} if program == "prometheus" else {}
    scrape = {"job_name": "gpuwatch", "scrape_interval": "1s"}
    scrape |= {"http_sd_configs": [discovery]} if hub_url else {"static_configs": [{"targets": [target]}]}
    (folder / "scrape.yml").write_text(json.dumps({"scrape_configs": [scrape]}))
    address = f"127.0.0.1:{free_port()}"
    with (folder / "log").open("wb") as log:
        server = subprocess.Popen([need_program(program), *_command(program, folder, address)], stderr=log)
    try:
        yield f"http://{address}"
    finally:
        server.kill()
        server.wait()


def has_results(url, query):
    try:
        with urlopen(f"{url}/api/v1/query?{urlencode({'query': query})}", timeout=30) as answer:
            return bool(json.load(answer)["data"]["result"])
    except OSError:
        return False
