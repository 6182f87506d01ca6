from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuwatch.errors import UserError
from gpuwatch.usage.periods import parse_period, parse_time

BERLIN = "CET-1CEST,M3.5.0,M10.5.0/3"
NOW = datetime.fromisoformat("2026-03-30T10:30+02:00").timestamp()  # the Monday after summer time began


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("now", "2026-03-30T10:30+02:00"),
        ("90m", "2026-03-30T09:00+02:00"),
        ("1h30m", "2026-03-30T09:00+02:00"),
        (" 2 Hours ago ", "2026-03-30T08:30+02:00"),
        ("-1d", "2026-03-29T10:30+02:00"),
        ("now-1d", "2026-03-29T10:30+02:00"),
        ("last 24 hours", "2026-03-29T10:30+02:00"),
        ("today", "2026-03-30T00:00+02:00"),
        ("Yesterday", "2026-03-29T00:00+01:00"),
        ("yesterday 18:00", "2026-03-29T18:00+02:00"),
        ("monday", "2026-03-30T00:00+02:00"),
        ("last monday", "2026-03-23T00:00+01:00"),
        ("fri", "2026-03-27T00:00+01:00"),
        ("9:15", "2026-03-30T09:15+02:00"),
        ("22:00", "2026-03-29T22:00+02:00"),
        ("2026-02", "2026-02-01T00:00+01:00"),
        ("2026-03-01", "2026-03-01T00:00+01:00"),
        ("2026/03/01", "2026-03-01T00:00+01:00"),
        ("20260301", "2026-03-01T00:00+01:00"),
        ("2026-03-01 14:00", "2026-03-01T14:00+01:00"),
        ("2026-03-01T14:00:05Z", "2026-03-01T14:00:05+00:00"),
        ("2026-03-01 14:00 UTC", "2026-03-01T14:00+00:00"),
        ("2026-03-01T14:00-05:00", "2026-03-01T14:00-05:00"),
        ("1772373600.5", "2026-03-01T14:00:00.5+00:00"),
    ],
)
def test_times_are_read_as_people_type_them(time_zone, typed, meant):
    time_zone(BERLIN)
    assert parse_time("since", typed, NOW) == datetime.fromisoformat(meant).timestamp()


@pytest.mark.parametrize("typed", ["", "7", "soon", "2026-02-30", "03/01/2026", "25:00", "nan", "1772373600000", "7x"])
def test_what_is_no_time_is_refused_with_examples(typed):
    with pytest.raises(UserError, match=r"since: .* write it like"):
        parse_time("since", typed, NOW)


def test_a_period_must_run_forward():
    with pytest.raises(UserError, match="before until"):
        parse_period("2026-03-01", "2026-03-01", NOW)


@given(st.text("0123456789-:+.TZ dhw", max_size=24) | st.text(max_size=12))
def test_any_text_gives_a_time_or_a_refusal(text):
    try:
        assert 0 <= parse_time("since", text, NOW) < 1e10
    except UserError as error:
        assert "is not a time" in str(error)
