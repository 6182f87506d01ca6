import os
import shutil

import pytest
from msgspec.structs import replace

from gpuwatch.collect import sysfs as reader
from gpuwatch.model.network import Port
from tests.collect import sysfs
from tests.support.system import wait_for

HEALTHY = Port(device="mlx5_0", up=True, gigabits_per_second=400, times_down=2, errors=7)


@pytest.mark.parametrize(
    "content", [None, "folder", b"", b"N/A (no PMA)\n", b"-1\n", b"\xff\x00", b"18446744073709551615\n"]
)
@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("state", {"up": None, "gigabits_per_second": None}),
        ("rate", {"gigabits_per_second": None}),
        ("counters/link_downed", {"times_down": None}),
        ("counters/symbol_error", {"errors": 4}),
        ("link_layer", {}),
    ],
)
def test_a_missing_or_odd_file_costs_only_its_reading(tmp_path, name, lost, content):
    folder = sysfs.port(tmp_path, "mlx5_0", link_downed=2, symbol_error=3, port_rcv_errors=4)
    assert reader.read_ports(tmp_path) == (HEALTHY,)
    (folder / name).unlink()
    if content == "folder":
        (folder / name).mkdir()
    elif content is not None:
        (folder / name).write_bytes(content)
    assert reader.read_ports(tmp_path) == (replace(HEALTHY, **lost),)


def test_a_roce_port_counts_its_interfaces_losses_and_a_virtual_function_is_left_out(tmp_path):
    sysfs.write(sysfs.port(tmp_path, "mlx5_0", link_layer="Ethernet"), {"gid_attrs/ndevs/0": "eth2"})
    sysfs.port(tmp_path, "mlx5_1")
    sysfs.write(
        tmp_path / "class/infiniband", {"mlx5_0/device/net/eth2/carrier_down_count": 5, "mlx5_1/device/physfn": ""}
    )
    assert reader.read_ports(tmp_path) == (replace(HEALTHY, roce=True, times_down=5, errors=0),)


def test_the_fabric_manager_is_looked_for_only_beside_a_switch_and_where_processes_show(tmp_path, spawn):
    def running(sees_all_processes=True):
        return reader.SysfsReader(sees_all_processes)._read(str(tmp_path), []).fabric_manager_running

    assert running() is None
    sysfs.nvswitch(tmp_path)
    assert (running(), running(sees_all_processes=False)) == (False, None)
    spawn([shutil.copy(shutil.which("sleep"), tmp_path / "nv-fabricmanager"), "60"])
    assert running() is True


def test_an_adapter_that_hangs_delays_no_sample_and_its_ports_become_unknown(tmp_path, monkeypatch, stack):
    monkeypatch.setattr(reader, "_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(reader, "_WAIT_SECONDS", 0.05)
    state, watcher = sysfs.port(tmp_path, "mlx5_0") / "state", reader.SysfsReader(True)
    stack.callback(watcher.close)
    wait_for(lambda: watcher.read(str(tmp_path), []).ports)
    state.unlink()
    os.mkfifo(state)
    assert (watcher.read(str(tmp_path), []).ports, watcher.is_current) == ((), False)
    state.write_text("4: ACTIVE\n")
