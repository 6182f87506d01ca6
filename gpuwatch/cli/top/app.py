"""The full-screen view: its panes, their heights and its keys. It only reads."""

import textwrap
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import ClassVar

from rich.text import Text
from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.widgets import Static

from gpuwatch.cli.terminal import notice_texts
from gpuwatch.cli.top import lines
from gpuwatch.cli.top.detail import detail_of
from gpuwatch.cli.top.lines import ScreenLine, note
from gpuwatch.cli.top.processes import SORT_KEYS, by_job, contexts_of
from gpuwatch.cli.top.sources import Frame, FramePoller, Query
from gpuwatch.cli.top.widgets import LineList
from gpuwatch.model.summary import GpuSummary, NodeSummary
from gpuwatch.text import counted, format_duration, printable

_MAX_HISTORY_SAMPLES = 300  # more than the widest sparkline shows
_LATE_AFTER_INTERVALS, _LATE_SLACK_SECONDS = 2, 3  # with no answer for longer, the screen says that it is out of date
_MAX_NOTICES = 2
_LABEL_COLUMNS = 12


class Updated(Message):
    """The poller has a new frame or a new error."""


class TopApp(App[None], inherit_bindings=False):
    CSS = """
    Screen { overflow: hidden; }
    #header, #keys { height: auto; }
    #keys { dock: bottom; }
    """
    ENABLE_COMMAND_PALETTE = False
    ALLOW_SELECT = False
    AUTO_FOCUS = "#main"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("q", "quit"),
        Binding("ctrl+c", "quit", priority=True),
        Binding("s", "sort"),
        Binding("r", "reverse"),
        Binding("m", "mine"),
        Binding("slash", "filter"),
        Binding("enter", "open"),
        Binding("escape", "escape"),
    ]

    def __init__(self, poller: FramePoller, me: str) -> None:
        super().__init__(ansi_color=True)  # the terminal's own palette and background
        self._poller, self._me = poller, me
        self._sort, self._reverse = "GPU", False
        self._history: dict[str, deque[float | None]] = defaultdict(lambda: deque(maxlen=_MAX_HISTORY_SAMPLES))
        self._sampled_at: float | None = None
        self._header, self._keys = Static(id="header"), Static(id="keys")
        self._is_typing = False  # keys then go to the filter
        self._problems, self._gpus, self._main, self._detail = map(LineList, ("problems", "gpus", "main", "detail"))
        self._detail_of: LineList | None = None  # the pane whose selection the detail pane follows, while it is open
        self._shown_text: dict[Static, Text] = {}

    def compose(self) -> ComposeResult:
        yield from (self._header, self._problems, self._gpus, self._main, self._detail, self._keys)

    def on_mount(self) -> None:
        self._poller.on_update = lambda: self.post_message(Updated())
        self.set_interval(self._poller.interval, self._redraw_if_late)
        self.on_updated()

    def on_updated(self) -> None:
        frame = self._poller.frame
        if frame and frame.report and frame.report.time != self._sampled_at:
            self._sampled_at = frame.report.time
            for gpu in frame.report.gpus:
                self._history[gpu.uuid].append(gpu.utilization)
        self._redraw()

    def on_resize(self, event: events.Resize) -> None:
        self.call_after_refresh(self._redraw)

    def on_key(self, event: events.Key) -> None:
        """Edits the filter here, because an Input widget gets its focus too late for keys that are typed ahead."""
        if self._is_typing:
            event.prevent_default()
            text = self._poller.query.text
            typed = event.character if event.is_printable and event.character else ""
            self._is_typing = event.key not in ("enter", "escape")
            edited = {"backspace": text[:-1], "escape": "", "ctrl+u": ""}.get(event.key, text + typed)
            self._ask(self._poller.query._replace(text=edited))
        elif self._detail_of:
            self.call_after_refresh(self._redraw)

    def action_sort(self) -> None:
        names = list(SORT_KEYS)
        self._sort, self._reverse = names[(names.index(self._sort) + 1) % len(names)], False
        self._redraw()

    def action_reverse(self) -> None:
        self._reverse = not self._reverse
        self._redraw()

    def action_mine(self) -> None:
        query = self._poller.query
        self._ask(query._replace(user=None if query.user else self._me))

    def action_filter(self) -> None:
        self._is_typing = True
        self._redraw()

    def action_open(self) -> None:
        pane = self.focused if isinstance(self.focused, LineList) else self._main
        subject = pane.selected.subject if pane.selected else None
        if isinstance(subject, NodeSummary):
            # The filter chose among the nodes, and would hide this one's processes.
            self._ask(self._poller.query._replace(node=subject.name, text=""))
        else:
            self._detail_of = None if self._detail_of else pane
            self._redraw()

    def action_escape(self) -> None:
        """Closes the innermost thing that is open: the detail pane, the filter, or a cluster's node."""
        if self._detail_of:
            self._detail_of = None
            self._redraw()
        elif self._poller.query.text:
            self._ask(self._poller.query._replace(text=""))
        elif self._poller.query.node:
            self._history.clear()  # it would have a gap that the sparklines cannot show
            self._ask(self._poller.query._replace(node=None))

    def _ask(self, query: Query) -> None:
        self._poller.ask(query)
        self._redraw()

    def _out_of_date(self) -> str | None:
        poller = self._poller
        age = time.monotonic() - poller.fetched_at
        if not poller.error and age <= _LATE_AFTER_INTERVALS * poller.interval + _LATE_SLACK_SECONDS:
            return None
        what = f"NOT LIVE: this is {format_duration(age)} old" if poller.frame else "NO DATA"
        return f"{what}; {poller.error or 'still waiting for an answer'}"

    def _redraw_if_late(self) -> None:
        if self._out_of_date():
            self._redraw()

    def _redraw(self) -> None:
        frame, (width, height) = self._poller.frame, self.size
        header = self._header_lines(frame)
        self._set_text(self._header, Text("\n", no_wrap=True, overflow="ellipsis").join(header))
        self._set_text(self._keys, self._key_line(frame))
        if frame is None:
            return
        problems = list(self._problem_lines(frame, width))
        gpus = [lines.gpu_line(gpu, list(self._history[gpu.uuid]), width) for gpu in self._shown_gpus(frame)]
        heading, main = self._process_pane(frame) if frame.is_node else self._node_pane(frame)
        if self._detail_of and isinstance(self.focused, LineList) and self.focused is not self._detail:
            self._detail_of = self.focused

        # Problems come first, but no pane may leave the others less than about a third of the screen.
        rows = height - len(header) - 1
        detail_rows = rows * 2 // 5 if self._detail_of else 0
        rows -= detail_rows
        gpu_rows = min(len(gpus) + 1, rows * 9 // 20) if gpus else 0
        problem_rows = min(len(problems) + 1, max(rows // 3, rows - gpu_rows - len(main) - 1))
        count = len({line.key for line in problems if line.subject})
        # Notices are listed last, so no problem follows a page that has one.
        has_more = frame.more_problems and not any(problem.is_notice for problem in frame.problems)
        self._problems.show(f"PROBLEMS  {count or ''}{'+' * has_more}", problems, problem_rows)
        self._gpus.show(lines.gpu_heading(width), gpus, gpu_rows)
        self._main.show(heading, main, max(rows - problem_rows - gpu_rows, 1))
        self._detail.show("DETAIL", list(self._detail_lines(frame, width)), detail_rows)

    def _set_text(self, widget: Static, text: Text) -> None:
        """An update lays the whole screen out again, so one that changes nothing is skipped."""
        if self._shown_text.get(widget) != text:
            self._shown_text[widget] = text
            widget.update(text)
            widget.styles.height, widget.styles.text_wrap = len(text.split("\n")), "nowrap"

    def _header_lines(self, frame: Frame | None) -> list[Text]:
        title = Text("gpuwatch top", "bold")
        notices = list(frame.notices) if frame else []
        if frame and frame.is_node:
            node = frame.nodes[0]
            driver = f"  driver {node.driver_version}" if node.driver_version else ""
            title = Text.assemble((printable(node.name), "bold"), printable(driver))
            notices += filter(None, [node.problem if node.up else "This node is not reporting."])
        elif frame:
            gpus = [gpu for node in frame.nodes for gpu in node.gpus]
            free = sum(gpu.state == "free" for gpu in gpus)
            title = Text(f"{counted(len(frame.nodes), 'node')}, {counted(len(gpus), 'GPU')}, {free} free", "bold")
        title.append(f"  {printable(frame.source) if frame else 'reading the GPUs'}", "not bold dim")
        late = [Text(printable(reason), "bold reverse red")] if (reason := self._out_of_date()) else []
        return [
            title,
            *late,
            *(Text(printable(each), "yellow") for each in list(dict.fromkeys(notices))[:_MAX_NOTICES]),
        ]

    def _key_line(self, frame: Frame | None) -> Text:
        query, is_node = self._poller.query, frame is None or frame.is_node
        if self._is_typing:
            return Text.assemble(
                ("Filter by user, pid, job or command: ", "bold"), printable(query.text), (" ", "reverse")
            )
        keys = [("q", "quit"), ("tab", "pane"), ("enter", "detail" if is_node else "open")]
        keys += [("s", "sort"), ("r", "reverse")] * is_node
        keys += [("m", f"only {self._me}" if query.user else "mine"), ("/", query.text or "filter")]
        keys += [("esc", "back")] * bool(query.node or query.text or self._detail_of)
        return Text.assemble(*(part for key, word in keys for part in ((key, "bold"), f" {printable(word)}  ")))

    def _shown_gpus(self, frame: Frame) -> tuple[GpuSummary, ...]:
        return frame.nodes[0].gpus if frame.is_node else ()

    def _problem_lines(self, frame: Frame, width: int) -> Iterator[ScreenLine]:
        user = self._poller.query.user
        problems = [problem for problem in frame.problems if not problem.is_notice]
        mine = [p for p in problems if not user or user in (*p.users, *(other.user for other in p.at_risk))]
        for problem in mine:
            yield from lines.problem_lines(problem, frame.now, width, name_node=not frame.is_node)
        if not mine:
            states = {gpu.state for node in frame.nodes for gpu in node.gpus}
            if self._out_of_date() or states <= {"unknown"}:
                yield note("Unknown: there are no current readings.")
            elif "unknown" in states:
                yield note(f"None {f'that concern {user}' if user else 'found'} on the GPUs that report.")
            else:
                yield note(f"None that concern {user}." if user else "None found.", "green")
        unsilenced = (problem for problem in frame.problems if not problem.silenced and not problem.stale)
        for notice in notice_texts(unsilenced, name_nodes=not frame.is_node):
            yield from map(note, textwrap.wrap(notice, max(width, 20), break_on_hyphens=False))

    def _process_pane(self, frame: Frame) -> tuple[str, list[ScreenLine]]:
        query, report = self._poller.query, frame.report
        contexts = contexts_of(report, frame.problems) if report else []
        jobs = by_job(contexts, self._sort, self._reverse, query.text, query.user)
        found = [line for job, members in jobs for line in lines.job_lines(job, members, frame.now, self._me)]
        empty = "No process matches." if contexts else "No process is on a GPU."
        if not contexts and not (report and report.gpus and all(gpu.allocations is not None for gpu in report.gpus)):
            empty = "The processes are unknown."
        if last_jobs := [last for last in frame.nodes[0].last_jobs if query.user in (None, last.user)]:
            found = [note(f"{empty} At the node's last report it had:"), *map(lines.stale_job_line, last_jobs)]
        return lines.process_heading(self._sort, self._reverse), found or [note(empty)]

    def _node_pane(self, frame: Frame) -> tuple[str, list[ScreenLine]]:
        query, width = self._poller.query, max((len(printable(node.name)) for node in frame.nodes), default=4)
        empty = note("No node matches." if query.text or query.user else "No node has reported yet.")
        return lines.node_heading(width), [lines.node_line(node, width) for node in frame.nodes] or [empty]

    def _detail_lines(self, frame: Frame, width: int) -> Iterator[ScreenLine]:
        if not self._detail_of:
            return
        subject = self._detail_of.selected.subject if self._detail_of.selected else None
        history = list(self._history[subject.uuid]) if isinstance(subject, GpuSummary) else []
        room = max(width - _LABEL_COLUMNS, 20)
        for number, (label, value) in enumerate(detail_of(subject, frame, history, room)):
            for place, part in enumerate(textwrap.wrap(value, room, break_on_hyphens=False)):
                yield ScreenLine((number, place), ((f"{'' if place else label:<{_LABEL_COLUMNS}}", "bold"), (part, "")))
