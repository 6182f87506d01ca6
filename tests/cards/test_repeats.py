"""A mild Xid that keeps coming back is one lasting alert."""

import pytest

from gpuwatch.config.forecast import HealthSettings
from tests.detect.rig import Rig, gpu, node

HOUR, DAY = 3600, 86400


def play(gaps, code=94):
    """The card has the Xid, then is quiet for the first gap, and so on. The agent restarts in each gap."""
    rig = Rig(interval=20).play(100, node(gpu()))
    for gap in gaps:
        rig.play(0, node(gpu(xids=(code,))))
        rig.restart(down_for=max(0, gap - 200))
        rig.play(min(gap, 200), node(gpu()))
    return rig


@pytest.mark.parametrize(("gap", "alerts"), [(600, 1), (3 * HOUR, 3), (6 * DAY, 3)])
@pytest.mark.parametrize("code", [92, 94])
def test_from_the_third_occasion_one_alert_stands_for_all_until_a_quiet_week(gap, alerts, code):
    rig = play([gap] * 7, code)
    assert len({alert.id for alert in rig.changes}) == alerts
    assert (rig.alert.recurring, rig.alert.severity, rig.alert.next_action) == (True, "warning", "inspect")
    assert f"keeps reporting Xid {code}" in rig.alert.summary
    assert "7 times" in rig.alert.summary
    rig.restart(down_for=7 * DAY)
    assert not rig.play(200, node(gpu())).firing


@pytest.mark.parametrize(
    ("gaps", "code"), [([20] * 6 + [2 * HOUR], 94), ([8 * DAY] * 4, 94), ([2 * HOUR] * 4, 63), ([2 * HOUR] * 4, 13)]
)
def test_one_burst_rare_repeats_notices_and_program_errors_are_no_pattern(gaps, code):
    rig = play(gaps, code)
    assert rig.changes
    assert not any(alert.recurring for alert in rig.changes)
    assert not any(alert.recurring for alert in rig.firing)


def test_a_worse_fault_leads_and_ignoring_the_code_ends_the_pattern():
    rig = play([2 * HOUR] * 3).play(0, node(gpu(xids=(48,))))
    assert (rig.alert.symptoms, rig.alert.recurring) == (("xid_48", "xid_94"), False)
    rig = play([2 * HOUR] * 3)
    rig.settings = Rig(health=HealthSettings(ignore_xids=(94,))).settings
    rig.restart()
    assert not rig.play(200, node(gpu())).firing
