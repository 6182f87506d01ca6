"""Builds the Flask app from the declared routes."""

import gzip
import logging
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, get_origin, get_type_hints

import msgspec
from flask import Flask, Response, g, request
from werkzeug.datastructures import MultiDict
from werkzeug.exceptions import (
    BadRequest,
    HTTPException,
    InternalServerError,
    NotFound,
    RequestEntityTooLarge,
    ServiceUnavailable,
)

from gpuwatch.config.schema import keys_of
from gpuwatch.config.settings import CurrentSettings
from gpuwatch.decode_errors import describe_error
from gpuwatch.errors import StorageError, UserError
from gpuwatch.server.auth import Guard
from gpuwatch.server.openapi import describe
from gpuwatch.server.pages import add_pages
from gpuwatch.server.privacy import sees_all_commands, without_others_commands
from gpuwatch.server.routes import SHARED_ROUTES
from gpuwatch.server.routing import DEFAULT_MAX_BODY_BYTES, Access, Download, Route, Routes
from gpuwatch.text import MIB, format_size

log = logging.getLogger(__name__)

_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; font-src 'self'; "
        "connect-src 'self'; manifest-src 'self'; base-uri 'self'; form-action 'self'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
}
_COMPRESS_ABOVE_BYTES = 4096


def create_app(
    parts: Mapping[str, object], settings: CurrentSettings, guard: Guard, own_routes: Iterable[Route] = ()
) -> Flask:
    app = Flask("gpuwatch", static_folder=None)
    routes = Routes([*SHARED_ROUTES, *own_routes])

    @routes.get("/api/v1/openapi.json", media_types=("application/json",))
    def get_openapi() -> Download:
        """This API, as OpenAPI 3.1."""
        return Download(msgspec.json.encode(describe(routes)), "application/json")

    by_endpoint = {f"{route.method} {route.path}": route for route in routes}
    for endpoint, route in by_endpoint.items():
        view = _view(route, {**parts, "guard": guard}, settings)
        app.add_url_rule(route.path, endpoint, view, methods=[route.method])
    add_pages(app, guard)

    @app.before_request
    def admit() -> None:
        """The one place where a request is authorized. It reads only the headers: see `check_headers`."""
        if request.routing_exception:
            raise request.routing_exception
        # The dashboard's files and Flask's own answer to OPTIONS hold no data, and have no Route.
        route = None if request.method == "OPTIONS" else by_endpoint.get(request.endpoint or "")
        g.access = route.access if route else "public"
        # Public routes skip the guard, so that a probe passes whatever credentials it happens to carry.
        if route and route.access != "public":
            g.caller = guard.admit(request, route.access)
        _check_body_size(route.max_body if route else DEFAULT_MAX_BODY_BYTES)

    app.after_request(_finish)
    app.register_error_handler(Exception, error_response)
    return app


def check_headers(app: Flask, environ: dict[str, Any]) -> Access:
    """Raises the HTTP error with which the app would refuse this request, before its body has been read.

    Otherwise returns the access that the route needs, which the caller is then known to have.
    """
    with app.request_context(environ):
        app.preprocess_request()
        access: Access = g.access
        return access


def _check_body_size(max_bytes: int) -> None:
    if (request.content_length or 0) > max_bytes:
        limit = format_size(max_bytes) if max_bytes >= MIB else f"{max_bytes // 1024} KiB"
        raise RequestEntityTooLarge(f"The body is too large: this route takes at most {limit}.")


def _view(route: Route, parts: dict[str, Any], settings: CurrentSettings) -> Callable[..., Response]:
    """Wraps a handler, and passes it the arguments that its signature names."""
    wanted = get_type_hints(route.handler)
    wanted_parts = {name: value for name, value in parts.items() if name in wanted}
    # `explain` answers only about the text that the caller sent.
    holds_others_data = route.access in ("read", "write") and route.path != "/api/v1/explain"

    def view(**arguments: Any) -> Response:
        if "caller" in wanted:
            arguments["caller"] = parts["guard"].identify(request) if route.access == "public" else g.caller
        if "settings" in wanted:
            arguments["settings"] = settings.value
        if "query" in wanted:
            arguments["query"] = _read_query(request.args, wanted["query"])
        if "body" in wanted:
            arguments["body"] = _read_body(wanted["body"])
        result = route.handler(**wanted_parts, **arguments)
        if holds_others_data and not sees_all_commands(g.caller, settings.value):
            result = without_others_commands(result, g.caller.user)
        return _response(result)

    return view


def _read_query(arguments: MultiDict[str, str], query_type: type[msgspec.Struct]) -> msgspec.Struct:
    keys = keys_of(query_type)
    if unknown := sorted(arguments.keys() - keys.keys()):
        raise BadRequest(f"Unknown parameter {unknown[0]!r}. This route takes: {', '.join(keys)}.")
    given = {
        name: values if get_origin(keys[name].type) in (list, tuple) else values[-1]
        for name, values in arguments.lists()
        if any(values)
    }
    try:
        query = msgspec.convert(given, query_type, strict=False)
    except msgspec.ValidationError as error:
        raise BadRequest(f"Bad parameter: {describe_error(error, query_type)}.") from None
    for key in keys.values():
        if isinstance(value := getattr(query, key.attribute), float) and not math.isfinite(value):
            raise BadRequest(f"Bad parameter: {key.name} must be a finite number.")
    return query


def _read_body(body_type: type) -> object:
    body = request.get_data(cache=False)
    try:
        return body if body_type is bytes else msgspec.json.decode(body, type=body_type)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise BadRequest(f"Bad JSON body: {describe_error(error, body_type)}.") from None


def _response(result: object) -> Response:
    if isinstance(result, Download):
        response = Response(result.content, result.status, content_type=result.media_type)
        if result.gzipped and request.accept_encodings["gzip"]:
            response.set_data(result.gzipped)
            response.headers.update({"Content-Encoding": "gzip", "Vary": "Accept-Encoding"})
        if result.filename:
            response.headers.set("Content-Disposition", "attachment", filename=result.filename)
        return response
    return Response(msgspec.json.encode(result), content_type="application/json")


def error_response(error: Exception) -> Response:
    """Every refusal is JSON with one sentence, whether Flask or the request limiter makes it."""
    if isinstance(error, UserError):
        error = BadRequest(str(error))
    elif isinstance(error, StorageError):
        error = ServiceUnavailable(f"History cannot be read at the moment: {error}.")
    if not isinstance(error, HTTPException):
        log.error("%s %s failed", request.method, request.path, exc_info=error)
        error = InternalServerError("gpuwatch failed on this request. Its log says why.")
    if error.description == NotFound.description:
        error.description = "There is nothing at this address. /api/v1/openapi.json lists the routes."
    response = _response({"error": error.description})
    response.status_code = error.code or 500
    response.headers.extend((name, value) for name, value in error.get_headers() if name != "Content-Type")
    response.headers.update(_SECURITY_HEADERS)
    if error.code == 401:
        response.headers["WWW-Authenticate"] = 'Bearer realm="gpuwatch"'
    return response


def _finish(response: Response) -> Response:
    response.headers.update(_SECURITY_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    is_text = (response.mimetype or "").startswith(("text/", "application/json", "image/svg"))
    if is_text and (response.content_length or 0) > _COMPRESS_ABOVE_BYTES and response.status_code == 200:
        response.headers["Vary"] = "Accept-Encoding"
        if request.accept_encodings["gzip"] and not response.content_encoding:
            response.set_data(gzip.compress(response.get_data(), compresslevel=1, mtime=0))
            response.content_encoding = "gzip"
    return response
