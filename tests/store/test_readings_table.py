"""The table of readings, and the format of history that it defines."""

import math
from typing import get_args

import msgspec
import pytest

from gpuwatch.detect.sanity import plausible
from gpuwatch.model.gpu import Gpu
from gpuwatch.model.readings import READINGS, STORED_RESOLUTIONS
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.text import GIB
from tests.store.building import MIDNIGHT, gpu, steady


def test_every_numeric_field_of_a_gpu_has_one_row():
    fields = msgspec.structs.fields(Gpu)
    numeric = [
        field.name for field in fields if set(get_args(field.type)) & {int, float, bool} and field.default is None
    ]
    numeric.remove("minor")  # names the card, as its index does
    assert sorted(row.field for row in READINGS) == sorted(numeric)


@pytest.mark.parametrize("row", READINGS, ids=lambda row: row.field)
def test_a_value_outside_a_readings_range_becomes_unknown(row):
    def checked(value):
        card = Gpu(index=0, uuid="GPU-0", **{row.field: value})
        return getattr(plausible(Snapshot(time=MIDNIGHT, gpus=(card,), processes=())).gpus[0], row.field)

    low, high, _ = row.unit
    assert [checked(value) for value in (low, high, low - 1, high + 1, math.nan)] == [low, high, None, None, None]


def test_a_rollup_holds_its_readings_as_release_0_1_0_did():
    """history.db, spools and older agents all depend on these positions and resolutions. New readings come after."""
    card = gpu(
        memory_used=2 * GIB,
        utilization=11.1,
        sm_activity=22.2,
        tensor_activity=33.3,
        power_watts=444.4,
        temperature_celsius=55.5,
        sm_clock_mhz=1666,
    )
    (rollup,) = steady(MIDNIGHT, 10, [card])
    (stored,) = rollup.gpus
    assert stored.low[:7] == stored.mean[:7] == stored.high[:7] == (2048, 111, 222, 333, 4444, 555, 1666)


def test_stored_readings_fill_their_positions_and_have_a_metric_for_promql():
    stored = [row for row in READINGS if row.stored]
    assert {row.field: row.stored.position for row in stored} == {
        name: at for at, name in enumerate(STORED_RESOLUTIONS)
    }
    assert [row.field for row in stored if not row.metric] == []
