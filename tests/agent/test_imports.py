"""Which modules an agent loads, since they are most of its memory. `benchmarks.overhead` measures the memory itself."""

import subprocess
import sys

import pytest

from gpuwatch.collect.nvml.child import _PROGRAM
from gpuwatch.collect.python_child import start_python
from gpuwatch.deferred_imports import UNUSED_BY_DAEMONS, UNUSED_BY_NVML_CHILD
from tests.support.daemons import HURRIED, Daemon
from tests.support.system import ROOT, wait_for

# A module has __builtins__ once its code has run.
PRINT_LOADED = 'print("loaded:", *(name for name, it in sys.modules.items() if "__builtins__" in dir(it)), flush=True)'
LOADED_ON_DEMAND = {"urllib3", "html", "smtplib", "gpuwatch.explain", "grpc", "textual", "numpy", "pynvml"}
BEHIND_DEFERRED_MODULES = {"dateutil", "pluggy", "http.server", "urllib.request", "wsgiref", "zipfile"}


def test_a_working_agent_loads_nothing_that_it_does_not_use(tmp_path, darknet):
    script = f"import atexit, sys, gpuwatch.cli.main; atexit.register(lambda: {PRINT_LOADED}); gpuwatch.cli.main.main()"
    with Daemon("agent", tmp_path, env=darknet.env | HURRIED, command=[sys.executable, "-c", script]) as agent:
        (alert,) = wait_for(agent.alerts)
        assert agent.json("/api/v1/history/node", node=alert["node"])["source"] == "sqlite"
        assert agent.metric("gpuwatch_ready") == [1]
        assert [agent.request("GET", path).status for path in ("/", "/no/such/page")] == [200, 404]
    loaded = set(agent.log.rpartition("loaded:")[2].split())
    assert "flask" in loaded
    assert sorted(loaded & {*UNUSED_BY_DAEMONS, *BEHIND_DEFERRED_MODULES, *LOADED_ON_DEMAND}) == []


def test_the_nvml_child_loads_little_besides_pynvml():
    with start_python(_PROGRAM.removesuffix("main()") + PRINT_LOADED) as child:
        loaded = set(child.communicate()[0].decode().split())
    assert "pynvml" in loaded
    assert not loaded & {*UNUSED_BY_NVML_CHILD, "subprocess", "shutil", "tempfile", "random", "ipaddress"}
    assert not loaded & {"msgspec", "logging", "gpuwatch.model", "gpuwatch.config"}


@pytest.mark.parametrize(
    "use",
    [
        "assert fractions.Fraction(1, 2) == 0.5",
        "assert Fraction(1, 2) == 0.5",
        "from fractions import Decimal; assert Decimal(1) == 1",
    ],
)
def test_a_deferred_module_is_loaded_if_it_is_needed_after_all(use):
    script = f"""
import sys
from gpuwatch.deferred_imports import defer_imports
defer_imports({{"fractions": ["Fraction"], "no_such_module": []}})
import fractions
from fractions import Fraction
assert "decimal" not in sys.modules
{use}
assert isinstance(fractions.Fraction(1), fractions.Fraction) and Fraction(3) == 3
class Derived(Fraction): pass
Derived()
"""
    ran = subprocess.run([sys.executable, "-S", "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert ran.stderr.splitlines()[-1].startswith("ImportError: Derived needs the real Fraction")
