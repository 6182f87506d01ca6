"""`make test-vm`. Each file is one part, and can run alone; its tests run in order and share what they start."""

import fcntl

import pytest

from tests.support.system import need_root
from tests.vm import disk
from tests.vm.guest import Guest, booted


@pytest.fixture(scope="session")
def machine():
    need_root()
    disk.WORK.mkdir(exist_ok=True)
    with (disk.WORK / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            pytest.exit("another run is using the guest", 2)
        if (kept := Guest()).is_connected():
            yield kept
        else:
            disk.build()
            with booted() as guest:
                yield guest


@pytest.fixture(scope="module")
def guest(machine):
    machine.show_gpus()
    yield machine
    machine.end_started()
    machine.run("systemctl reset-failed")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed and (guest := Guest()).is_connected():
        report.sections.append(("the guest's journal", guest.run("journalctl --lines 60", check=False)))
    return report
