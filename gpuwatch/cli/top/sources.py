"""Where `top` gets what it shows: from an agent or a hub, or from detectors that it runs itself."""

import contextlib
import threading
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol
from urllib.parse import quote

import msgspec
from msgspec import Struct

from gpuwatch.alerts.inhibition import without_symptoms
from gpuwatch.alerts.search import harm
from gpuwatch.cli.client import Client, Refused, Unreachable, connect
from gpuwatch.cli.problems import Problem, without_listed_symptoms
from gpuwatch.cli.status.remote import ServerState
from gpuwatch.config.load import load_settings
from gpuwatch.config.settings import Settings
from gpuwatch.errors import UserError
from gpuwatch.model.overview import Overview
from gpuwatch.model.report import NodeReport
from gpuwatch.model.summary import NodeSummary, summarize

if TYPE_CHECKING:
    from gpuwatch.pipeline.node import Pipeline

_MAX_ALERTS = 200  # the worst come first, and nobody scrolls through more in a terminal
# Utilization and CPU use are rates, so they are known only from the second sample on, which is taken this soon.
_SECOND_SAMPLE_AFTER_SECONDS = 0.5


class Query(NamedTuple):
    node: str | None = None  # the one that is open, in a cluster
    text: str = ""
    user: str | None = None


class Frame(Struct, kw_only=True):
    """One moment of a node, or of a cluster's list of nodes."""

    now: float
    source: str  # says where it came from
    notices: list[str] = []
    problems: list[Problem] = []  # worst first, with no symptom beside its cause
    more_problems: bool = False
    nodes: list[NodeSummary] = []
    is_node: bool = True  # `nodes` has the one node that is shown in full
    report: NodeReport | None = None  # of that node, unless it is silent


class FrameSource(Protocol):
    def fetch(self, query: Query) -> Frame: ...

    def close(self) -> None: ...


class LocalSource:
    """Runs the agent's pipeline for as long as `top` is open. It stores and sends nothing."""

    def __init__(self, settings: Settings) -> None:
        from gpuwatch.collect.sampler import Sampler  # not needed, and slow to import, where a daemon answers

        self._settings, self._sampler = settings, Sampler(settings, follow_logs=False)

    @cached_property
    def _pipeline(self) -> "Pipeline":
        """It is made on the poller's thread, so that its imports do not delay the first screen."""
        from gpuwatch.pipeline.node import Pipeline

        return Pipeline(self._settings.agent.node_name, self._settings)

    def fetch(self, query: Query) -> Frame:
        snapshot = self._sampler.sample()
        step = self._pipeline.step(snapshot)
        alerts = sorted(without_symptoms(step.firing), key=harm)
        return Frame(
            now=step.time,
            source="no agent: watching since top started",
            problems=[Problem(**msgspec.structs.asdict(alert)) for alert in alerts],
            nodes=[summarize(step.report, step.firing)],
            report=step.report,
        )

    def close(self) -> None:
        self._sampler.close()


class _Problems(Struct):
    alerts: list[Problem]
    next: str | None


class _Node(NodeSummary, frozen=True, kw_only=True):
    report: NodeReport | None


class RemoteSource:
    def __init__(self, new_client: Callable[[], Client]) -> None:
        self._new_client, self._client = new_client, new_client()
        self._client.get_as("/api/v1/alerts", _Problems, limit=1)  # fails now if the daemon cannot be read

    def fetch(self, query: Query) -> Frame:
        try:
            return self._fetch(query)
        except (Unreachable, Refused):
            self._client = self._new_client()  # a daemon that restarts may have another port and token
            raise

    def _fetch(self, query: Query) -> Frame:
        client, name = self._client, query.node
        session = client.get_as("/api/v1/session", ServerState)
        frame = Frame(now=session.now, source=f"{session.role} at {client.url}")
        frame.notices = [f"{session.mode.upper()}: this is not live data."] if session.mode != "live" else []
        frame.notices += filter(None, [session.not_ready, *session.notices])
        if name is None:
            wanted = {"q": query.text[:200], "user": query.user} if session.role == "hub" else {}
            frame.nodes, frame.is_node = client.get_as("/api/v1/overview", Overview, **wanted).nodes, False
            if session.role == "agent" and frame.nodes:
                name = frame.nodes[0].name
        if name is not None:
            node = client.get_as(f"/api/v1/nodes/{quote(name, safe='')}", _Node)
            frame.nodes, frame.is_node, frame.report = [node], True, node.report
        page = client.get_as("/api/v1/alerts", _Problems, node=query.node, limit=_MAX_ALERTS)
        frame.problems = without_listed_symptoms(page.alerts)
        frame.more_problems = page.next is not None
        return frame

    def close(self) -> None:
        pass


def open_source(url: str | None, data_dir: str | None, config: Path | None) -> FrameSource:
    """A daemon that was named and does not answer is an error. Otherwise, this process reads the GPUs itself."""
    if url or data_dir:
        return RemoteSource(lambda: connect(url, data_dir, config))
    try:
        return RemoteSource(lambda: connect(None, config=config, roles=["agent"]))
    except (Unreachable, Refused):
        return LocalSource(load_settings(config, need_secrets=False))


class FramePoller:
    """Fetches frames on a thread of its own, so that a hung driver or a slow hub never freezes the screen."""

    def __init__(self, source: FrameSource, interval: float) -> None:
        self.interval = interval
        self.query = Query()
        self.frame: Frame | None = None
        self.fetched_at = time.monotonic()
        self.error: str | None = None  # why the last fetch failed; `frame` is then the last good one
        self.on_update: Callable[[], object] = lambda: None
        self._source = source
        self._woken, self._closing = threading.Event(), False

    def start(self) -> None:
        threading.Thread(target=self._run, name="top", daemon=True).start()

    def ask(self, query: Query) -> None:
        """A node's own processes are filtered on screen, so only a daemon needs to be asked again."""
        self.query = query
        if isinstance(self._source, RemoteSource):
            self._woken.set()

    def close(self) -> None:
        self._closing = True
        self._woken.set()
        self._source.close()

    def _run(self) -> None:
        pause = min(self.interval, _SECOND_SAMPLE_AFTER_SECONDS)
        while not self._closing:
            self._woken.clear()
            try:
                self.frame, self.error, self.fetched_at = self._source.fetch(self.query), None, time.monotonic()
            except UserError as error:
                self.error = str(error).partition("; start one")[0]
            with contextlib.suppress(RuntimeError):  # the screen has just closed
                self.on_update()
            self._woken.wait(pause)
            pause = self.interval
