"""What a release offered, every later one offers. If this fails, keep the old name working beside the new one."""

import pytest

from tests.released.dump import RELEASES
from tests.released.surface import public_surface


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_no_command_flag_setting_route_field_metric_or_kind_is_gone(release):
    offered = set((release / "surface.txt").read_text().splitlines())
    assert {line.split()[0] for line in offered} == {
        "command",
        "setting",
        "variable",
        "route",
        "field",
        "metric",
        "kind",
    }
    assert sorted(offered - public_surface()) == []
