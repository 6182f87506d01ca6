"""Serves a daemon's pages and API, and runs its periodic jobs until a signal says stop."""

import gc
import logging
import os
import queue
import secrets
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from flask import Flask
from msgspec import structs

from gpuwatch.config.settings import Settings
from gpuwatch.config.values import Secret
from gpuwatch.daemon.address import fit_to_listener, local_url
from gpuwatch.daemon.discovery import INGEST_TOKEN_FILE, TOKEN_FILE, AddressFile, RunningDaemon, own_token
from gpuwatch.daemon.schedule import PeriodicJob, Schedule
from gpuwatch.daemon.state import AppState, shared_periodic_jobs
from gpuwatch.daemon.systemd import notify_ready
from gpuwatch.errors import UserError, reason_of
from gpuwatch.files import replace_file
from gpuwatch.server.app import create_app
from gpuwatch.server.auth import Guard
from gpuwatch.server.limiter import RequestLimiter
from gpuwatch.server.listener import listening, load_certificate
from gpuwatch.server.logouts import Logouts
from gpuwatch.server.metrics.daemon import daemon_families
from gpuwatch.server.metrics.exposition import MetricSource
from gpuwatch.server.pushes import PushHandler
from gpuwatch.server.routing import Route
from gpuwatch.server.status import DaemonStatus
from gpuwatch.store.folder import set_aside

log = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 4.5
_NEED_RESTART = ("agent.listen", "agent.node", "agent.hub", "hub.listen", "server.data_dir")


@dataclass(frozen=True)
class Hooks:
    """What one kind of daemon does besides what all of them do."""

    periodic_jobs: Sequence[PeriodicJob] = ()
    routes: Sequence[Route] = ()
    metrics: Sequence[MetricSource] = ()
    not_ready: Callable[[], str | None] = lambda: None  # returns why the data cannot be relied on
    on_push: PushHandler | None = None
    on_ingest_overload: Callable[[str], None] = lambda _: None  # takes the address of an agent that is turned away
    read_settings: Callable[[], Settings] | None = None  # for SIGHUP
    reconfigure: Callable[[Settings], None] = lambda _: None
    interrupt: Callable[[], None] = lambda: None  # makes running periodic jobs return soon
    # At Python's default of 700 every sample and scrape sets off a collection, which finds next to nothing.
    gc_after_allocations: int = 5000


def build_app(state: AppState, guard: Guard, hooks: Hooks) -> Flask:
    """Registers the daemon's metrics, and gives its routes the parts that they may ask for."""
    hub = state.settings.value.agent.hub if (state.role, state.mode) == ("agent", "live") else None
    status = DaemonStatus(
        state.role, state.mode, hub, hooks.not_ready, state.notices, state.alerts, state.history, state.cards
    )
    state.metrics.sources += [lambda: daemon_families(status, state.alerts, state.history), *hooks.metrics]
    names = "alerts", "history", "cards", "cluster", "clock", "metrics", "report_cache"
    parts = {name: getattr(state, name) for name in names}
    return create_app(parts | {"status": status}, state.settings, guard, hooks.routes)


def serve(state: AppState, listener: socket.socket, hooks: Hooks) -> None:
    """Call it on the main thread, with settings that went through `fit_to_listener`."""
    signals: queue.SimpleQueue[int] = queue.SimpleQueue()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda received, _: signals.put(received))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])  # SIGHUP was blocked during the start
    logging.getLogger("gpuwatch").setLevel(logging.INFO)
    local_token = Secret(secrets.token_urlsafe(32))
    guard = Guard(
        state.settings.value.server,
        *_tokens(state),
        local_token=local_token,
        readers_may_write=state.mode != "live",
        logouts=_open_logouts(state.data_dir / "logouts.json"),
    )
    tls = load_certificate(state.settings.value.server)
    limiter = RequestLimiter(build_app(state, guard, hooks), guard, hooks.on_push, hooks.on_ingest_overload)
    schedule = Schedule([*hooks.periodic_jobs, *shared_periodic_jobs(state)])
    url = local_url(listener, state.settings.value)

    def reload(read_settings: Callable[[], Settings]) -> None:
        try:
            settings = fit_to_listener(_keep_fixed(read_settings(), state.settings.value), listener)
            load_certificate(settings.server, tls)
            hooks.reconfigure(settings)
            state.alerts.reconfigure(settings)
        except Exception as error:  # whatever is wrong with the new settings, the daemon was running well
            state.notices["config"] = f"The new settings were refused, and the old ones stay in force: {error}"
            log.error("the old settings stay in force: %s", error, exc_info=not isinstance(error, UserError))
            return
        state.settings.value = settings
        state.history.reconfigure(settings)
        guard.reconfigure(settings.server, *_tokens(state))
        schedule.reschedule()
        state.notices.pop("config", None)
        log.info("reloaded the settings")

    # The objects made so far live as long as the daemon, so the garbage collector need not walk them again.
    gc.collect()
    gc.freeze()
    gc.set_threshold(hooks.gc_after_allocations)
    address_file = AddressFile(RunningDaemon(state.role, url, state.data_dir, local_token))
    # Commands that look for this machine's daemon must not find a demo.
    write_address = address_file.write if state.mode == "live" else lambda: None
    write_address()
    with closing(address_file), listening(listener, limiter, tls):
        schedule.start()
        log.info("serving on %s, with data in %s", url, state.data_dir)
        notify_ready()
        received = None
        while received not in (signal.SIGTERM, signal.SIGINT):
            received = None
            with suppress(queue.Empty):
                received = signals.get(timeout=1)
            schedule.follow_clock()
            write_address()  # the disk may have been full
            if received == signal.SIGHUP and hooks.read_settings:
                reload(hooks.read_settings)
        _exit_within(_SHUTDOWN_SECONDS)
        hooks.interrupt()
        schedule.stop(timeout=1)


def _open_logouts(path: Path) -> Logouts:
    save = partial(replace_file, path, durable=True)
    try:
        return Logouts(path.read_bytes(), save)
    except FileNotFoundError:
        return Logouts(save=save)
    except (OSError, ValueError) as error:
        set_aside(path, reason_of(error), "everyone must log in again")
    logouts = Logouts(save=save)
    logouts.add_all()
    return logouts


def _tokens(state: AppState) -> tuple[Secret, Secret | None]:
    server = state.settings.value.server
    token = server.token or own_token(state.data_dir / TOKEN_FILE)
    if state.role != "hub":
        return token, None
    return token, server.ingest_token or own_token(state.data_dir / INGEST_TOKEN_FILE)


def _keep_fixed(new: Settings, old: Settings) -> Settings:
    if bool(new.server.tls_certificate) != bool(old.server.tls_certificate):
        raise UserError("turning TLS on or off needs a restart")
    for setting in _NEED_RESTART:
        section, key = setting.split(".")
        value = getattr(getattr(old, section), key)
        if getattr(getattr(new, section), key) != value:
            log.warning("%s changes only at a restart", setting)
            new = structs.replace(new, **{section: structs.replace(getattr(new, section), **{key: value})})
    return new


def _exit_within(seconds: float) -> None:
    """A thread stuck on a dead disk or driver would keep Python from exiting. All that matters is committed."""

    def give_up() -> None:
        log.warning("leaving behind work that did not finish within %g s", seconds)
        os._exit(0)

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
