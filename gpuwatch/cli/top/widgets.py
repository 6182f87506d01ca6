"""The list that each of `top`'s panes is."""

from collections.abc import Sequence
from functools import lru_cache
from typing import ClassVar

from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.binding import Binding, BindingType
from textual.strip import Strip
from textual.widget import Widget

from gpuwatch.cli.top.lines import ScreenLine


@lru_cache
def _style(name: str) -> Style:
    return Style.parse(name or "none")


class LineList(Widget, can_focus=True):
    """A heading and lines, with a cursor that stays on its item when the lines are replaced or reordered.

    Textual's DataTable would do, but it measures and redraws every cell at each update.
    """

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)"),
        Binding("down,j", "move(1)"),
        Binding("pageup", "page(-1)"),
        Binding("pagedown", "page(1)"),
        Binding("home", "move(-1000000)"),
        Binding("end", "move(1000000)"),
    ]

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self._heading = ""
        self._lines: Sequence[ScreenLine] = ()
        self._cursor = self._top = 0  # positions in `_lines`

    @property
    def selected(self) -> ScreenLine | None:
        return self._lines[self._cursor] if self._lines else None

    def show(self, heading: str, lines: Sequence[ScreenLine], height: int) -> None:
        key = self.selected.key if self.selected else None
        is_same = heading == self._heading and [line.spans for line in lines] == [line.spans for line in self._lines]
        self._heading, self._lines = heading, lines
        if self._cursor:  # a cursor that was never moved stays at the top
            nearest = min(self._cursor, max(len(lines) - 1, 0))
            self._cursor = next((n for n, line in enumerate(lines) if line.key == key), nearest)
        if self.display != (height > 0) or (height and self.size.height != height):
            self.display, self.styles.height = height > 0, height
        self._scroll_to_cursor(height - 1)
        if not is_same:
            self.refresh()

    def action_move(self, items: int) -> None:
        starts = [n for n, line in enumerate(self._lines) if n == 0 or line.key != self._lines[n - 1].key]
        if starts:
            current = max(place for place, start in enumerate(starts) if start <= self._cursor)
            self._cursor = starts[max(min(current + items, len(starts) - 1), 0)]
            self._scroll_to_cursor(self.size.height - 1)
            self.refresh()

    def action_page(self, direction: int) -> None:
        self.action_move(direction * max(self.size.height - 2, 1))

    def on_mouse_scroll_down(self) -> None:
        self.action_move(1)

    def on_mouse_scroll_up(self) -> None:
        self.action_move(-1)

    def on_click(self, event: events.Click) -> None:
        if event.y > 0 and self._top + event.y <= len(self._lines):
            self._cursor = self._top + event.y - 1
            self.action_move(0)

    def _scroll_to_cursor(self, rows: int) -> None:
        end = self._cursor
        while end + 1 < len(self._lines) and self._lines[end + 1].key == self._lines[self._cursor].key:
            end += 1
        self._top = max(min(max(self._top, end + 1 - rows), self._cursor, len(self._lines) - rows), 0)

    def render_line(self, y: int) -> Strip:
        width, number = self.size.width, self._top + y - 1
        if y == 0:
            more = "▲" * (self._top > 0) + "▼" * (self._top + self.size.height - 1 < len(self._lines))
            style = _style("bold underline" if self.has_focus else "dim underline")
            heading = Strip([Segment(self._heading, style)]).adjust_cell_length(width - len(more), style)
            return Strip.join([heading, Strip([Segment(more, _style("bold"))])])
        if number >= len(self._lines):
            return Strip.blank(width, _style(""))
        line = self._lines[number]
        if self.has_focus and number == self._cursor and line.subject is not None:
            segments, fill = [Segment("".join(text for text, _ in line.spans), _style("reverse"))], "reverse"
        else:
            segments, fill = [Segment(text, _style(style)) for text, style in line.spans if text], ""
        return Strip(segments).adjust_cell_length(width, _style(fill))
