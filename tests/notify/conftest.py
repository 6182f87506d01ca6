import time

import pytest

from gpuwatch.notify.manager import AlertManager
from tests.support.alerts import settings_from
from tests.support.receivers import MockWebhook

QUICK = {"notify__group_wait": "0.2s", "server__external_url": "https://gpus.example/watch/"}


@pytest.fixture
def hook():
    with MockWebhook() as receiver:
        yield receiver


@pytest.fixture
def configure(tmp_path):
    return lambda toml="", **flags: settings_from(tmp_path, toml, **QUICK | flags)


@pytest.fixture
def open_manager(tmp_path, configure):
    """Each call is one run of a daemon on the same data folder."""
    managers = []

    def start(toml="", clock=time.time, folder=tmp_path, **flags):
        managers.append(AlertManager(configure(toml, **flags), folder, clock))
        managers[-1].start()
        return managers[-1]

    yield start
    for manager in managers:
        manager.stop()
