"""Rewrites the tables of settings, metrics and routes in docs/ from the code. `make docs` runs it."""

import inspect
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
from prometheus_client.metrics_core import Metric

from gpuwatch.agent.latest import LatestSample
from gpuwatch.agent.main import build_agent
from gpuwatch.agent.own_routes import own_routes
from gpuwatch.agent.routes import agent_routes
from gpuwatch.agent.uplink import Uplink
from gpuwatch.collect.sampler import Sampler
from gpuwatch.config.load import SHORT_VARIABLES
from gpuwatch.config.metrics import MetricsSettings
from gpuwatch.config.render import toml_value
from gpuwatch.config.schema import keys_of
from gpuwatch.config.settings import Settings
from gpuwatch.config.values import Secret
from gpuwatch.daemon.serve import Hooks, build_app
from gpuwatch.daemon.state import AppState, open_state
from gpuwatch.hub.main import hub_hooks, open_hub
from gpuwatch.model.batch import Sender
from gpuwatch.model.report import NodeReport
from gpuwatch.server.auth import Guard
from gpuwatch.server.cluster import LiveNode
from gpuwatch.server.openapi import openapi_path
from gpuwatch.server.routes import SHARED_ROUTES

DOCS = Path(__file__).parents[1] / "docs"
MARK = "<!-- `make docs` writes the rest of this page from the code. -->"


def table_row(cells: list[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def table(heading: str, columns: list[str], rows: Iterable[list[str]], introduction: str = "") -> str:
    lines = [table_row(columns), "|" + "---|" * len(columns), *map(table_row, rows)]
    return "\n\n".join(filter(None, [f"## {heading}", introduction, "\n".join(lines)]))


def first_paragraph(documented: object) -> str:
    return " ".join((inspect.getdoc(documented) or "").partition("\n\n")[0].split())


def section_tables(section: type[msgspec.Struct], name: str, heading: str) -> Iterator[str]:
    rows = []
    for key in keys_of(section).values():
        default = "" if key.default in (None, (), {}, "") else f"`{toml_value(key.default)}`"
        variable = SHORT_VARIABLES.get(f"{name}.{key.name}")
        notes = [key.description, "Secret." * key.is_secret, f"Variable: `{variable}`." if variable else ""]
        rows.append([f"`{key.name}`", default, " ".join(filter(None, notes))])
    yield table(f"`{heading}`", ["Key", "Default", "Meaning"], rows, first_paragraph(section))
    for key in keys_of(section).values():
        if key.table:
            yield from section_tables(key.table, f"{name}.{key.name}", f"[[{name}.{key.name}]]")


def families_of(state: AppState, hooks: Hooks) -> dict[str, Metric]:
    """Includes those that have no series at the moment."""
    build_app(state, Guard(state.settings.value.server, Secret("unused"), None), hooks)
    return {family.name: family for source in state.metrics.sources for family in source()}


def metric_tables(on_agent: dict[str, Metric], on_hub: dict[str, Metric]) -> Iterator[str]:
    groups = {
        "On agents": [m for name, m in on_agent.items() if name not in on_hub and name.startswith("gpuwatch_")],
        "On agents and the hub": [m for name, m in on_hub.items() if name in on_agent and name.startswith("gpuwatch_")],
        "On the hub": [m for name, m in on_hub.items() if name not in on_agent],
        "With `metrics.dcgm`": [m for name, m in on_agent.items() if name.startswith("DCGM_")],
    }
    for heading, families in groups.items():
        rows = ([f"`{m.name}{'_total' * (m.type == 'counter')}`", m.documentation] for m in families)
        yield table(heading, ["Metric", "Meaning"], rows)


def generated() -> dict[str, list[str]]:
    settings = Settings(metrics=MetricsSettings(dcgm=True))
    with (
        tempfile.TemporaryDirectory() as folder,
        Sampler(settings) as sampler,
        open_state("agent", "live", settings, Path(folder, "agent")) as agent,
        open_state("hub", "live", settings, Path(folder, "hub")) as hub,
    ):
        latest, sender = (
            LatestSample("node", agent.cluster, agent.settings),
            Sender(node="node", agent_id="", version=""),
        )
        _, on_agent = build_agent(agent, latest, sampler, Uplink(sender, agent.settings, agent.data_dir, latest, {}))
        on_hub = hub_hooks(hub, open_hub(hub))
        agent.cluster.put(LiveNode("node", NodeReport(node="node", time=0, elapsed=0, version="")))
        agent_only = [*agent_routes("", None), *own_routes("", None)]
        routes = sorted([*SHARED_ROUTES, *on_hub.routes, *agent_only], key=lambda route: route.path)
        metrics = list(metric_tables(families_of(agent, on_agent), families_of(hub, on_hub)))
    route_rows = ([f"`{r.method} {openapi_path(r)}`", r.access, first_paragraph(r.handler)] for r in routes)
    return {
        "configuration.md": [
            text for name, key in keys_of(Settings).items() for text in section_tables(key.type, name, f"[{name}]")
        ],
        "metrics.md": metrics,
        "api.md": [table("Routes", ["Route", "Access", "Answer"], route_rows)],
    }


def pages() -> dict[Path, str]:
    """Each page as it should be."""
    return {
        DOCS / name: "\n\n".join([(DOCS / name).read_text().partition(MARK)[0] + MARK, *tables]) + "\n"
        for name, tables in generated().items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
