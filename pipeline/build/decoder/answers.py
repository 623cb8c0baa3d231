"""The gate on a language model's answers to the user's rows, for a task whose answers can be compared."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pipeline.build.decoder.graph import DecoderBuild
from pipeline.build.parity import CLASSIFIER_AGREEMENT, LIMITS, Parity
from pipeline.build.samples import Samples
from pipeline.cache.store import cached_fact, key_of
from pipeline.config.schema import ParityConfig
from pipeline.devices.cpu import cpu_flags

log = logging.getLogger(__name__)

ROWS = 100


def with_gated_answers(
    build: DecoderBuild, reference: DecoderBuild | None, samples: Callable[[], Samples] | None, limits: ParityConfig
) -> DecoderBuild:
    """Below fp32, refuse a build that changes too many answers. By default, as many must hold as next tokens."""
    precision = build.target.precision
    if samples is None or reference is None or precision == "fp32":
        return build
    rows = samples()

    def compare() -> dict[str, Any]:
        log.info("checking the answers at %s on your rows (once)", precision)
        batches, answers = rows.checks(ROWS, build.target.device, False), []
        for side in (reference, build):
            with side.open() as graph:
                answers.append([rows.answer(graph, feeds) for feeds in batches])
        return rows.compare(*answers).to_record()

    key = key_of("answers", build.identity(), build.device.name, cpu_flags(), rows.identity())
    parity, what = Parity(**cached_fact(key, compare)), f"{build.model.name} on {build.engine.name} at {precision}"
    if limits.min_agreement is None:
        limits = replace(limits, min_agreement=LIMITS.get(precision, LIMITS["fp32"])[0])
    parity.enforce(limits, what, is_reduced=True)
    if parity.agreement is not None and parity.agreement < CLASSIFIER_AGREEMENT:
        log.warning(f"{what} changes {1 - parity.agreement:.0%} of its source's answers on {parity.rows} of your rows.")
    return replace(build, notes={**build.notes, "answers_parity": parity.to_record()})
