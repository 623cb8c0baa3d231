import time

from pipeline.jobs.usage import OtherWork


def test_other_work_is_metered_over_a_window_too_short_for_a_cards_energy():
    meter = OtherWork()
    assert meter.cores() is None
    with meter:
        time.sleep(0.25)
    assert meter.cores() >= 0
