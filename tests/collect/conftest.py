import contextlib
import subprocess

import pytest

from gpuwatch.collect.nvml import quarantine, supervisor
from gpuwatch.collect.sampler import Sampler
from tests.collect.support import HEADER, settings
from tests.nvml_stub.node import StubNode


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def stub(stack, monkeypatch):
    """Starts a stub node, which this process's NVML children then load."""

    def start(first, header=HEADER, **options):
        node = stack.enter_context(StubNode(header, [first], **options))
        for name in ("LD_LIBRARY_PATH", "NVML_STUB_STATE"):
            monkeypatch.setenv(name, node.env[name])
        return node

    return start


@pytest.fixture
def new_sampler(stack):
    return lambda data_dir=None, **collect: stack.enter_context(Sampler(settings(**collect), data_dir))


@pytest.fixture
def short_retries(monkeypatch):
    """Shortens the waits between attempts, which are counted in tens of seconds."""
    monkeypatch.setattr(quarantine, "_PROBE_INTERVAL_SECONDS", 0.5)
    monkeypatch.setattr(supervisor, "_DRIVER_CHECK_INTERVAL_SECONDS", 0.1)
    monkeypatch.setattr(supervisor, "_MAX_RETRY_SECONDS", 0.5)


@pytest.fixture
def spawn(stack):
    def start(command, **options):
        process = stack.enter_context(subprocess.Popen(command, **options))
        stack.callback(process.kill)
        return process

    return start
