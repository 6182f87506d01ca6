import pytest

from gpuwatch.config.settings import Settings
from gpuwatch.usage.digest import weekly_digest
from tests.store.building import DAY, HOUR, MIDNIGHT, alert, gpu, holds, process, settings_with, steady

MONDAY = MIDNIGHT + 3 * DAY
ON_MONDAYS = settings_with(weekly_digest="monday")


@pytest.fixture
def week(history, clock, time_zone):
    clock.now = MONDAY + 9 * HOUR
    cards = [gpu(holds(1)), gpu(holds(1), index=1), gpu(holds(2), index=2), gpu(index=3)]
    fields = {"processes": [process(1), process(2, "user2")], "firing": [alert("stalled_job", 2, index=2)]}
    history.add(steady(MONDAY - DAY, DAY + 8 * HOUR, cards, every=1800, **fields))
    return history


def test_the_digest_says_what_was_wasted_and_by_whom(week):
    assert weekly_digest(week, ON_MONDAYS, MONDAY + 9 * HOUR) == (
        "weekly-usage-2024-10-07",
        "GPU usage, 30 Sep to 6 Oct",
        [
            "72 of 96 GPU-hours were held: 48 used, 24 wasted (24 stalled).",
            "Held GPUs drew 25.9 kWh.",
            "Most held: user1 48, user2 24.",
            "user2 wasted 24 of 24 GPU-hours (24 stalled).",
            "By job: gpuwatch report --by job --since 2024-09-30 --until 2024-10-07",
        ],
    )


def test_it_is_offered_under_one_key_from_nine_until_the_day_ends(week):
    offers = [weekly_digest(week, ON_MONDAYS, MONDAY + hour * HOUR) for hour in range(-24, 48)]
    assert [hour - 24 for hour, offer in enumerate(offers) if offer] == list(range(9, 24))
    assert len({offer.key for offer in offers if offer}) == 1


def test_it_is_off_by_default(week):
    assert not any(weekly_digest(week, Settings(), MONDAY + day * DAY + 10 * HOUR) for day in range(7))


def test_a_week_in_which_nothing_was_held_sends_nothing(history, time_zone):
    history.add(steady(MIDNIGHT, HOUR, [gpu()], every=600))
    assert weekly_digest(history, ON_MONDAYS, MONDAY + 10 * HOUR) is None


def test_the_digest_mentions_an_outage(week):
    week.add(steady(MONDAY - 3 * DAY, DAY, [gpu(index=index) for index in range(4)], every=1800))
    assert "There is no data for a further 96 GPU-hours." in weekly_digest(week, ON_MONDAYS, MONDAY + 9 * HOUR).lines
