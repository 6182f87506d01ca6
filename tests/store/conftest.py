import time

import pytest

from gpuwatch.config.settings import Settings
from gpuwatch.store.history import open_history
from tests.store.building import Clock


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def history(tmp_path, clock):
    opened = open_history(Settings(), tmp_path, clock)
    yield opened
    opened.close()


@pytest.fixture
def time_zone(monkeypatch):
    def move_to(zone):
        monkeypatch.setenv("TZ", zone)
        time.tzset()

    move_to("UTC")
    yield move_to
    monkeypatch.undo()
    time.tzset()
