"""Rewrites the lists of settings, metrics, routes and recorded fields in docs/ from the code. `make docs` runs it."""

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
from gpuwatch.model.gpu import Allocation, Gpu, MigInstance
from gpuwatch.model.process import Process
from gpuwatch.model.report import NodeReport
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.server.auth import Guard
from gpuwatch.server.cluster import LiveNode
from gpuwatch.server.openapi import openapi_path
from gpuwatch.server.routes import SHARED_ROUTES
from gpuwatch.server.routing import Route

DOCS = Path(__file__).parents[1] / "docs"
MARK = "<!-- `make docs` writes the rest of this page from the code. -->"
ROUTE_HEADINGS = {
    "read": "Routes for readers",
    "write": "Routes for named users and admins",
    "admin": "Routes for admins",
    "ingest": "Routes for agents",
    "public": "Routes that need no token",
}


def listing(heading: str, items: Iterable[str], introduction: str = "") -> str:
    return "\n\n".join(filter(None, [f"## {heading}", introduction, "\n".join(f"- {item}" for item in items)]))


def first_paragraph(documented: object) -> str:
    return " ".join((inspect.getdoc(documented) or "").partition("\n\n")[0].split())


def setting_lists(section: type[msgspec.Struct], name: str, heading: str) -> Iterator[str]:
    items = []
    for key in keys_of(section).values():
        default = "" if key.default in (None, (), {}, "") else f" = {toml_value(key.default)}"
        variable = SHORT_VARIABLES.get(f"{name}.{key.name}")
        notes = ", ".join(filter(None, ["secret" * key.is_secret, variable and f"`{variable}`"]))
        items.append(f"`{key.name}{default}`{f' ({notes})' if notes else ''}: {key.description}")
    yield listing(f"`{heading}`", items, first_paragraph(section))
    for key in keys_of(section).values():
        if key.table:
            yield from setting_lists(key.table, f"{name}.{key.name}", f"[[{name}.{key.name}]]")


def families_of(state: AppState, hooks: Hooks) -> dict[str, Metric]:
    """Includes those that have no series at the moment."""
    build_app(state, Guard(state.settings.value.server, Secret("unused"), None), hooks)
    return {family.name: family for source in state.metrics.sources for family in source()}


def metric_lists(on_agent: dict[str, Metric], on_hub: dict[str, Metric]) -> Iterator[str]:
    groups = {
        "On agents": [m for name, m in on_agent.items() if name not in on_hub and name.startswith("gpuwatch_")],
        "On agents and the hub": [m for name, m in on_hub.items() if name in on_agent and name.startswith("gpuwatch_")],
        "On the hub": [m for name, m in on_hub.items() if name not in on_agent],
    }
    for heading, families in groups.items():
        yield listing(heading, (f"`{m.name}{'_total' * (m.type == 'counter')}`: {m.documentation}" for m in families))
    # Each of these repeats a metric above, and whoever turns them on knows them from dcgm-exporter.
    yield "## With `metrics.dcgm`\n\n" + ", ".join(f"`{name}`" for name in on_agent if name.startswith("DCGM_"))


def route_lists(routes: list[Route]) -> Iterator[str]:
    """Gives the first sentence about each route. The OpenAPI document has the rest."""
    for access in sorted({route.access for route in routes}, key=list(ROUTE_HEADINGS).index):
        summaries = {f"{r.method} {openapi_path(r)}": first_paragraph(r.handler) for r in routes if r.access == access}
        items = (f"`{name}`: {text.partition('. ')[0].rstrip('.')}." for name, text in summaries.items())
        yield listing(ROUTE_HEADINGS[access], items)


def recorded_fields() -> Iterator[str]:
    objects: dict[str, type[msgspec.Struct]] = {
        "A snapshot": Snapshot,
        "Each of `gpus`": Gpu,
        "Each of `allocations`": Allocation,
        "Each of `mig_instances`": MigInstance,
        "Each of `processes`": Process,
    }
    for title, struct in objects.items():
        yield f"{title} has " + ", ".join(f"`{field.encode_name}`" for field in msgspec.structs.fields(struct)) + "."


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
        metrics = list(metric_lists(families_of(agent, on_agent), families_of(hub, on_hub)))
    return {
        "configuration.md": [
            text for name, key in keys_of(Settings).items() for text in setting_lists(key.type, name, f"[{name}]")
        ],
        "metrics.md": metrics,
        "api.md": list(route_lists(routes)),
        "recordings.md": [listing("Fields", recorded_fields())],
    }


def pages() -> dict[Path, str]:
    """Each page as it should be."""
    return {
        DOCS / name: "\n\n".join([(DOCS / name).read_text().partition(MARK)[0] + MARK, *lists]) + "\n"
        for name, lists in generated().items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
