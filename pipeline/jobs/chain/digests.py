"""The digests of a chain's input and models, found without running a step."""

from dataclasses import asdict
from typing import Any

from pipeline.config.schema import DataConfig
from pipeline.config.steps import in_step, steps_of
from pipeline.jobs.chain.check import check_chain
from pipeline.predictor.context import context_with


def chain_digests(config: dict[str, Any], may_guess: bool) -> dict[str, str | None]:
    """Under the keys of `records.steps.digests_of`. What only the earlier steps' results would show is left out.

    A guess is the model's digest with no data: where it equals a run's the model is the same, but else it may be too.
    """
    first, *later = steps = steps_of(config)
    with in_step(first.name):
        alone = context_with("model", first.config)
    assert alone.data is not None
    own, models = alone.record.digests(), check_chain(steps, alone.data)
    for step in (step for step in later if may_guess and step.name not in models):
        models[step.name] = context_with("model", step.config | {"data": asdict(DataConfig())}).model.sha256
    found = {f"steps.{name}.model": digest for name, digest in models.items()}
    files = {f"steps.{first.name}.files": own["files"]} if "files" in own and not first.where else {}
    return {**found, f"steps.{first.name}.model": own["model"], "data": own["data"], **files}
