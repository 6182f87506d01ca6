"""Declares routes once, with types, so that checking, permissions and the OpenAPI file cannot drift apart.

    routes = Routes()

    @routes.get("/api/v1/things/<name>")
    def show_thing(cluster: Cluster, name: str, query: ThingQuery) -> Thing:
        '''One line for the API reference.'''

A handler takes what it needs, by name. The daemon's parts are `alerts`, `cards`, `history`, `cluster`, `clock`,
`metrics`, `report_cache`, `status` and `guard`, and `settings` are those in force. From the request come `caller`, the
path's parts, `query` (a struct, read from the query string) and `body` (a struct, read from JSON, or bytes). A handler
returns a struct or a Download. To refuse, it raises UserError (400) or one of werkzeug's HTTP exceptions, with a
sentence as the description.
"""

import gzip
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from msgspec import Meta, Struct, json

from gpuwatch.errors import BadCursor

Access = Literal["public", "read", "write", "admin", "ingest"]
Clock = Callable[[], float]  # Unix seconds; in a replay, the recording's
Handler = TypeVar("Handler", bound=Callable[..., Any])
Item = TypeVar("Item")

DEFAULT_MAX_BODY_BYTES = 64 * 1024


class Caller(NamedTuple):
    """Who is asking. A `write` route admits named users too, and must let them change only what they own."""

    user: str | None = None  # the name that a trusted proxy gave
    can_read: bool = False
    is_admin: bool = False
    can_ingest: bool = False

    def may(self, access: Access) -> bool:
        can_write = self.is_admin or (self.can_read and self.user is not None)
        allowed = {"read": self.can_read, "write": can_write, "admin": self.is_admin, "ingest": self.can_ingest}
        return access == "public" or allowed[access]


class Download(NamedTuple):
    """A response that is not JSON, or is already encoded."""

    content: bytes | Iterator[bytes]  # an iterator is streamed, outside the request's context
    media_type: str
    filename: str | None = None
    status: int = 200
    gzipped: bytes | None = None  # the same content, for a response that is sent many times

    @classmethod
    def shared_json(cls, answer: Struct) -> "Download":
        """Encodes an answer once. It bypasses `server.private_commands`, so it must hold nothing private."""
        content = json.encode(answer)
        return cls(content, "application/json", gzipped=gzip.compress(content, compresslevel=1, mtime=0))


Since = Annotated[str, Meta(max_length=64, description="Unix seconds, an ISO date or time, or a time ago such as 6h.")]
Until = Annotated[str, Meta(max_length=64, description="As `since`, or `now`.")]
Name = Annotated[str, Meta(max_length=1024)]
Limit = Annotated[int, Meta(ge=1, le=1000, description="The most items to return.")]
Cursor = Annotated[str | None, Meta(description="The `next` of the page before.")]


class PageQuery(Struct, kw_only=True):
    """The base of every list's query. The answer's `next` is the following page's `cursor`, or null."""

    limit: Limit = 100
    cursor: Cursor = None


def page_of(items: Sequence[Item], query: PageQuery, key: Callable[[Item], str]) -> tuple[list[Item], str | None]:
    """One page of `items`, which are sorted by `key`. The cursor is a key, so it survives items coming and going."""
    try:  # in hex, so that it can go into a URL as it is
        start = bisect_right(items, bytes.fromhex(query.cursor).decode(), key=key) if query.cursor else 0
    except ValueError:
        raise BadCursor() from None
    page = list(items[start : start + query.limit])
    return page, key(page[-1]).encode().hex() if start + query.limit < len(items) else None


class Route(NamedTuple):
    method: str
    path: str  # in Flask's syntax
    handler: Callable[..., Any]
    access: Access
    max_body: int  # bytes
    media_types: tuple[str, ...]  # of the Downloads that the handler may return


class Routes(list[Route]):
    def get(
        self, path: str, access: Access = "read", media_types: tuple[str, ...] = ()
    ) -> Callable[[Handler], Handler]:
        return self._adder("GET", path, access, DEFAULT_MAX_BODY_BYTES, media_types)

    def post(
        self, path: str, access: Access = "write", max_body: int = DEFAULT_MAX_BODY_BYTES
    ) -> Callable[[Handler], Handler]:
        return self._adder("POST", path, access, max_body, ())

    def delete(self, path: str, access: Access = "write") -> Callable[[Handler], Handler]:
        return self._adder("DELETE", path, access, DEFAULT_MAX_BODY_BYTES, ())

    def _adder(
        self, method: str, path: str, access: Access, max_body: int, media_types: tuple[str, ...]
    ) -> Callable[[Handler], Handler]:
        def add(handler: Handler) -> Handler:
            self.append(Route(method, path, handler, access, max_body, media_types))
            return handler

        return add
