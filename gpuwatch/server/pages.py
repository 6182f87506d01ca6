"""Serves the dashboard's files, at the root or under a sub-path."""

import hashlib
import mimetypes
from pathlib import Path
from urllib.parse import urlsplit

from flask import Flask, Response, request
from markupsafe import escape
from werkzeug.exceptions import NotFound
from werkzeug.security import safe_join

from gpuwatch.config.daemon import ServerSettings
from gpuwatch.server.auth import Guard

_PACKAGE = Path(__file__).parents[1]
# The wheel carries web/ inside the package; in a checkout it stands beside it.
WEB = next(folder for folder in (_PACKAGE / "web", _PACKAGE.parent / "web") if folder.is_dir())
# These paths are routed in the browser, so each is served index.html.
_SECTIONS = ("nodes", "jobs", "users", "alerts", "silences", "health", "cards", "usage", "explain", "login", "me")
# Browsers refuse a module of another type, and the system's table of media types cannot be relied on.
_MEDIA_TYPES = {".js": "text/javascript", ".mjs": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


def sub_path(settings: ServerSettings) -> str:
    return urlsplit(settings.external_url or "").path.rstrip("/")


def base_path(guard: Guard) -> str:
    """The sub-path under which the browser sees the dashboard, such as `/gpus`, or an empty string."""
    forwarded = request.headers.get("X-Forwarded-Prefix", "") if guard.is_from_proxy(request) else ""
    return ("/" + forwarded.strip("/\\")).rstrip("/") or sub_path(guard.settings)


def add_pages(app: Flask, guard: Guard) -> None:
    """The files hold no data, so they need no token: the login page is one of them."""

    def page(**_: str) -> Response:
        text = (WEB / "index.html").read_text(encoding="utf-8")
        return Response(text.replace("{{base}}", escape(base_path(guard))), mimetype="text/html")

    section = f"/<any({','.join(_SECTIONS)}):section>"
    for rule in ("/", section, f"{section}/", f"{section}/<path:rest>"):
        app.add_url_rule(rule, "page", page)
    app.add_url_rule("/static/<path:name>", "static", _static_file)


def _static_file(name: str) -> Response:
    try:
        content = Path(safe_join(str(WEB), name) or WEB).read_bytes()
    except (OSError, ValueError):
        raise NotFound("There is no such file.") from None
    media_type = _MEDIA_TYPES.get(Path(name).suffix) or mimetypes.guess_type(name)[0] or "text/plain"
    response = Response(content, mimetype=media_type, headers={"Cache-Control": "no-cache"})
    response.set_etag(hashlib.sha256(content).hexdigest()[:20], weak=True)
    response.make_conditional(request)
    return response
