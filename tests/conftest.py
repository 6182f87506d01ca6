import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.disks import small_disk  # noqa: F401 (a fixture)
from tests.support.receivers import MockWebhook

collect_ignore = ["vm"]  # `make test-vm` names it

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def private_environment(monkeypatch, tmp_path_factory):
    """Keeps the developer's own settings, proxies and data folder out of every test and its children."""
    for name in list(os.environ):
        if name.startswith("GPUWATCH_") or name.upper().endswith("_PROXY") or name == "CUDA_VISIBLE_DEVICES":
            monkeypatch.delenv(name)
    monkeypatch.setenv("GPUWATCH_CONFIG", os.devnull)
    monkeypatch.setenv("SLURM_CONF", os.devnull)  # or scontrol would ask DNS for a controller
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    monkeypatch.setenv("GPUWATCH_LEASES_DIR", str(tmp_path_factory.mktemp("leases")))


@pytest.fixture
def slack():
    with MockWebhook() as receiver:
        yield receiver


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI, a test that skips for want of a program has failed."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"nothing may skip in CI: {report.longrepr}"
    return report
