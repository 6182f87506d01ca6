"""Keeps libraries from loading the parts of themselves that we do not use, since every node pays for their memory.

A deferred module can be imported, and so can its submodules, but its code runs only when something in it is used. If a
new release of a library needs one after all, it is loaded then. That costs memory, which tests/agent/test_imports.py
reports.
"""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

# Each module is listed with the names that a library imports from it.
UNUSED_BY_DAEMONS: dict[str, Collection[str]] = {
    # Flask's blueprints, templates and development server, and Werkzeug's listing of routes.
    "flask.blueprints": ("Blueprint",),
    "jinja2": ("BaseLoader", "Environment", "FileSystemLoader", "Template", "TemplateNotFound"),
    "pprint": ("pformat",),
    "werkzeug.serving": ("is_running_from_reloader", "run_simple"),
    # These packages' __init__ imports all their modules, and we import the few that we use by their full names.
    "a2wsgi": (),
    "prometheus_client": (),
    # The plugins and column conversions of sqlite-utils, which bring pluggy and dateutil.
    "sqlite_utils.hookspecs": ("hookimpl", "hookspec"),
    "sqlite_utils.plugins": ("ensure_plugins_loaded", "pm"),
    "sqlite_utils.recipes": (),
    # uvicorn's worker processes, WSGI adapter and logging files.
    "configparser": ("RawConfigParser",),
    "logging.config": (),
    "uvicorn.middleware.wsgi": ("WSGIMiddleware",),
    "uvicorn.supervisors": ("ChangeReload", "Multiprocess"),
    # Suggestions for a misspelt setting, and msgspec's support for older Pythons.
    "difflib": (),
    "typing_extensions": ("NotRequired", "Required", "get_type_hints"),
    # shutil's archive formats.
    "bz2": (),
    "lzma": (),
    # APScheduler's version number, plugins, process pool, and time zones other than UTC.
    "apscheduler": (),
    "concurrent.futures.process": ("BrokenProcessPool",),
    "importlib.metadata": ("entry_points", "version"),
    "multiprocessing": (),
    "tzlocal": ("get_localzone",),
    "zoneinfo": ("ZoneInfo",),
}
UNUSED_BY_NVML_CHILD: dict[str, Collection[str]] = {
    "ctypes.util": ("find_library",),  # pynvml imports it, and with it subprocess, shutil and tempfile
    "typing": ("Any",),  # only annotations name it
    "urllib.parse": ("quote_from_bytes",),  # for pathlib's as_uri
}
# These are the listed names that a library does call, with what it gets in their place.
_SUBSTITUTES: dict[str, object] = {
    # APScheduler lists its plugins as it is imported. It needs none, since we pass it objects and not their names.
    "entry_points": lambda **_: (),
    # msgspec makes the same choice where typing_extensions is not installed.
    "get_type_hints": lambda *arguments, **options: import_module("typing").get_type_hints(*arguments, **options),
}


def defer_imports(unused: Mapping[str, Collection[str]]) -> None:
    """Applies to the whole process. Call it before the libraries are imported."""
    sys.meta_path.insert(0, _DeferringFinder(unused))


class _DeferringFinder:
    def __init__(self, unused: Mapping[str, Collection[str]]) -> None:
        self._unused = unused

    def find_spec(self, name: str, path: Sequence[str] | None, _: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self._unused else None
        if spec is None or not isinstance(loader := spec.loader, SourceFileLoader):
            return None  # a zip file's loader, for one, is shared with modules that must not be deferred
        run = loader.exec_module

        def defer(module: ModuleType) -> None:
            _run_on_first_use(module, run, self._unused[name])

        loader.exec_module = defer  # type: ignore[method-assign]
        return spec


def _run_on_first_use(module: ModuleType, run: Callable[[ModuleType], None], names: Collection[str]) -> None:
    namespace = vars(module)

    def load(name: str) -> object:
        if name == "__path__":  # `from module import name` asks for this, to learn whether it is a package
            raise AttributeError(name)
        if namespace.get("__getattr__") is load:
            for each in ("__getattr__", *names):
                del namespace[each]
            run(module)
        return getattr(module, name)

    namespace.update({name: _SUBSTITUTES.get(name) or _placeholder(name, load) for name in names}, __getattr__=load)


def _placeholder(name: str, load: Callable[[str], object]) -> type:
    """Returns a class, so that annotations and base classes may name it. Calling it calls the real thing."""

    def call(cls: type, *arguments: object, **options: object) -> object:
        if cls is not placeholder or not callable(real := load(name)):
            raise ImportError(f"{cls.__name__} needs the real {name}, so {__name__} must not defer its module")
        return real(*arguments, **options)

    placeholder = type(name, (), {"__new__": call})
    return placeholder
