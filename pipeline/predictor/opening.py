"""From overrides to a finished build, in the caller's process."""

import sys
import threading

from pipeline.config.composer import Composer
from pipeline.config.from_python import Settings, as_overrides
from pipeline.config.overrides import key_in
from pipeline.config.secrets import Secrets
from pipeline.errors import PipelineError, RequestError
from pipeline.models.reader import PathLike
from pipeline.predictor.context import RunContext, context_with

# Hydra keeps its state in globals.
_COMPOSING = threading.Lock()


def built_context(overrides: Settings, config_dir: PathLike | None, config_name: str) -> RunContext:
    with _COMPOSING, Composer(as_overrides(overrides), config_dir, config_name) as composer:
        keys = set(map(key_in, composer.overrides))
        given = [*["job=predict"] * ("job.on_error" in keys and "job" not in keys), *composer.overrides]
        if composer.names_steps(given):
            raise RequestError(
                "A Predictor runs one model, and this config has steps. Open a Predictor for each step, or run the "
                "chain on a file with pipeline.run([..., 'job=predict'])."
            )
        config = composer.config(given)
    sys.path += [path for path in composer.import_paths if path not in sys.path]
    try:
        return context_with("build", config, for_callers_rows=True, overrides=given)
    except PipelineError as error:
        if (masked := Secrets.found_in(config).mask_text(str(error))) != str(error):
            raise type(error)(masked) from None
        raise
