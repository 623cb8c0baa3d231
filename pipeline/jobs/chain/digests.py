"""The digests of a chain's input and models, found without running a step."""

from typing import Any

from pipeline.config.steps import in_step, steps_of
from pipeline.jobs.chain.check import check_chain
from pipeline.predictor.context import context_with


def chain_digests(config: dict[str, Any]) -> dict[str, str | None]:
    """Under the keys of `records.steps.digests_of`. What only the earlier steps' results would show is left out."""
    first, *_ = steps = steps_of(config)
    with in_step(first.name):
        alone = context_with("model", first.config)
    assert alone.data is not None
    own = alone.record.digests()
    found = {f"steps.{name}.model": digest for name, digest in check_chain(steps, alone.data).items()}
    files = {f"steps.{first.name}.files": own["files"]} if "files" in own and not first.where else {}
    return {**found, f"steps.{first.name}.model": own["model"], "data": own["data"], **files}
