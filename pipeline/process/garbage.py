"""Collecting garbage at the usual rate takes up to a third of the time of importing MLflow or transformers."""

import gc

START_UP_THRESHOLD = 1_000_000
#: Read on import, so before anything changes them.
USUAL_THRESHOLDS = gc.get_threshold()


def collect_rarely() -> None:
    gc.set_threshold(START_UP_THRESHOLD)
