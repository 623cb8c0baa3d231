"""The tracker's process. A command starts it before it imports Hydra."""

import gc

from pipeline.process.parent import Capture, Child
from pipeline.process.pause import allow_pauses
from pipeline.process.spare import Spare

#: A job that has run this long is slowed by a few percent at most, by what is left of MLflow's start-up.
LONGEST_PAUSE_S = 15.0


class Helper(Child):
    def __init__(self, for_sqlite: bool, capture: Capture | None = None, may_fork: bool = False) -> None:
        self.for_sqlite, self.capture = for_sqlite, capture or Capture()
        spare = Spare(self.capture.file) if may_fork else None
        super().__init__(_serve, for_sqlite, output=self.capture.file, spare=spare)


def _serve(for_sqlite: bool) -> None:
    allow_pauses(LONGEST_PAUSE_S)
    from pipeline.tracking.imports import import_mlflow

    gc.disable()
    import_mlflow(for_sqlite)
    gc.freeze()
    gc.enable()
    from pipeline.tracking.upload import serve_requests

    serve_requests()
