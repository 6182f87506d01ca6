"""gpuwatch record"""

import contextlib
import gzip
import logging
import math
import queue
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import click

from gpuwatch.cli.options import config_option
from gpuwatch.collect.sampler import Sampler
from gpuwatch.config.load import load_settings
from gpuwatch.config.values import Duration
from gpuwatch.errors import UserError, user_input
from gpuwatch.model.recording import encode_lines, header_for
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.text import counted, printable

log = logging.getLogger(__name__)


@click.command("record")
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--interval", metavar="SECONDS", help="The time between samples. Default: 2. [GPUWATCH_INTERVAL]")
@click.option("--duration", metavar="TIME", help="Stop after this long, such as 90s or 2h. Unset: until Ctrl-C.")
@click.option("--node", metavar="NAME", help="This node's name. Unset: its host name. [GPUWATCH_NODE]")
@click.option("--force", is_flag=True, help="Overwrite FILE if it exists.")
@config_option
def command(
    file: Path, interval: str | None, duration: str | None, node: str | None, force: bool, config: Path | None
) -> None:
    """Save this node's raw samples to FILE, for `gpuwatch replay`. A name that ends in .gz is compressed."""
    settings = load_settings(config, {"agent.interval": interval, "agent.node": node}, need_secrets=False)
    with user_input("--duration"):
        seconds = math.inf if duration is None else Duration.parse(duration)
    count, problem = 0, None
    with Sampler(settings) as sampler:
        stop = _stop_on_signals(sampler)
        with _writer(file, force) as write:
            for count, snapshot in enumerate(_samples(sampler, settings.agent.interval, seconds, stop), 1):
                header = [header_for(settings.agent.node_name, snapshot)] if count == 1 else []
                write(encode_lines([*header, snapshot.without_log_text()]))
                if header:
                    click.echo(printable(f"Recording to {file}. Press Ctrl-C to stop."), err=True)
                if snapshot.driver_problem and snapshot.driver_problem != problem:
                    log.warning("%s", snapshot.driver_problem.message)
                problem = snapshot.driver_problem
    click.echo(printable(f"Saved {counted(count, 'snapshot')} to {file}."), err=True)


def _stop_on_signals(sampler: Sampler) -> queue.SimpleQueue[int]:
    """The handler queues the signal instead of raising, so no line is left half written. SimpleQueue is reentrant."""
    stop: queue.SimpleQueue[int] = queue.SimpleQueue()

    def handle(number: int, _: object) -> None:
        stop.put(number)
        sampler.close()  # cuts short a sample that is waiting for a hung GPU

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # under nohup, SIGHUP stays ignored
            signal.signal(number, handle)
    return stop


def _samples(sampler: Sampler, interval: float, seconds: float, stop: queue.SimpleQueue[int]) -> Iterator[Snapshot]:
    due = time.monotonic()
    end = due + seconds
    while True:
        snapshot = sampler.sample()
        if not stop.empty():
            return
        yield snapshot
        due = max(due + interval, time.monotonic())
        if due > end + interval / 100:  # the margin is for rounding: 0.1s three times is more than 0.3s
            return
        with contextlib.suppress(queue.Empty):
            stop.get(timeout=max(due - time.monotonic(), 0))
            return


@contextlib.contextmanager
def _writer(path: Path, force: bool) -> Iterator[Callable[[bytes], None]]:
    """Each write is flushed, through the compressor too, so that a kill loses at most one line."""
    try:
        mode = "wb" if force else "xb"
        with gzip.GzipFile(path, mode, compresslevel=6) if path.suffix == ".gz" else path.open(mode) as stream:

            def write(data: bytes) -> None:
                stream.write(data)
                stream.flush()

            yield write
    except FileExistsError:
        advice = "is a folder; name a file in it" if path.is_dir() else "exists; pass --force to overwrite it"
        raise UserError(f"{path} {advice}") from None
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
