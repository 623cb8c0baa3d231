"""Choose the int8 recipe, and keep just enough layers in float to pass the gate."""

import logging
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline.build.build import Build
from pipeline.build.export import cached_rewrite, rewritten
from pipeline.build.gate import Gate
from pipeline.cache.store import cached_fact, key_of
from pipeline.config.schema import ParityConfig
from pipeline.devices.cpu import cpu_flags, int8_overflows
from pipeline.errors import RequestError, UnsupportedError
from pipeline.models.end_token import READS_END_TOKEN
from pipeline.models.model import Arrays, Part
from pipeline.models.onnx_file import describe_onnx

log = logging.getLogger(__name__)

INT8_VERSION = 1
RANKING_ROWS = 8


@dataclass(frozen=True)
class Int8Recipe:
    #: One of static, backbone (static, for the convolutions alone), dynamic, per_token (dynamic, with a scale for
    #: each token), or weights (the engine quantises the activations itself).
    kind: str
    reduced_range: bool

    @property
    def levels(self) -> int:
        return 64 if self.reduced_range else 127


def choose_recipe(build: Build) -> Int8Recipe:
    layers = describe_onnx(build.model.path).weighted_layers
    if not sum(layers.values()):
        raise UnsupportedError(f"{build.model.name} has no weighted layer that int8 applies to. Use precision=auto.")
    # A vision transformer has one convolution too.
    is_convolutional = layers.get("Conv", 0) * 2 >= sum(layers.values())
    kind = "static" if is_convolutional else build.engine.int8_recipe
    if kind == "dynamic" and READS_END_TOKEN in build.model.corrections:
        kind = "per_token"
    return Int8Recipe(kind, kind != "weights" and int8_overflows(cpu_flags()))


def to_int8(build: Build, gate: Gate, limits: ParityConfig, earlier: Any = None) -> Build:
    """The build, quantised to int8. The result may still miss the limits; the caller enforces them.

    `earlier` is the `int8` note of the build whose results an update would keep. That build stays while it passes.
    """
    recipe = choose_recipe(build)
    if gate.samples.origin == "data" and _has_backbone(build):
        recipe = Int8Recipe("backbone", int8_overflows(cpu_flags()))
    gate.calibrated = recipe.kind in ("static", "backbone")

    def keeping(kept: list[str]) -> Build:
        def write(source: Path, to: Path) -> None:
            from pipeline.build.quantise.layers import quantise

            log.info("quantising (%s int8, %d layers in float)", recipe.kind, len(kept))
            quantise(source, to, recipe, kept, _calibration(gate))

        rows = gate.samples.rows_identity() if gate.calibrated else None
        # Cached builds, and the saved rows of jobs that ran them, are filed under this spelling.
        how = f"Recipe(kind={recipe.kind!r}, reduced_range={recipe.reduced_range})"
        return noted(rewritten(build, [INT8_VERSION, how, kept, rows], write), kept)

    def note(kept: Any, key: Any) -> dict[str, Any]:
        made = {"recipe": recipe.kind, "reduced_range": recipe.reduced_range, "float_layers": kept, "key": key}
        # So that a note on another model, or a damaged one, is never followed.
        return made | {"checksum": key_of(INT8_VERSION, build.model.sha256, made)[:16]}

    def noted(made: Build, kept: list[str]) -> Build:
        return replace(made, notes={**made.notes, "int8": note(kept, made.model.sha256)})

    def search(plain: Build) -> list[str]:
        parity = gate.measure(plain)
        if not (shortfall := parity.shortfall(limits, is_reduced=True)):
            return []
        log.info("int8 misses: %s; measuring each layer's share", shortfall)
        ranked = _rank(gate, recipe)
        # With more than half of its layers in float, a model is not int8.
        most = len(ranked) // 2
        counts = sorted({min(2**step, most) for step in range(most.bit_length() + 1)} - {0})
        for count in counts:
            attempt = keeping(ranked[:count])
            if count == most or passes(attempt):
                return ranked[:count]
            if not attempt.cache_hit:
                shutil.rmtree(attempt.model.path.parent, ignore_errors=True)
        return []

    def afresh() -> Build:
        plain = keeping([])
        if recipe.kind in ("backbone", "per_token"):
            # At seconds for each row, a search among its layers would take hours.
            return plain
        kept = cached_fact(key_of("float layers", plain.identity(), gate.identity(), limits), lambda: search(plain))
        final = keeping(kept) if kept else plain
        return replace(final, cache_hit=final.cache_hit and not (kept and gate.ran))

    def passes(made: Build) -> bool:
        return not gate.measure(made).shortfall(limits, is_reduced=True)

    if not isinstance(earlier, dict) or earlier != note(earlier.get("float_layers"), earlier.get("key")):
        return afresh()
    # The rows that a build was calibrated on may be gone, so that one cannot be made again.
    former = cached_rewrite(build, earlier["key"]) if gate.calibrated else keeping(earlier["float_layers"])
    if former and passes(former):
        return noted(former, earlier["float_layers"])
    if (made := afresh()).model.sha256 != earlier["key"] and passes(made):
        log.warning(
            "The earlier int8 build %s, so new rows get another. For one build throughout, run once with "
            "job.overwrite=true and no job.update.",
            "misses the gate on today's rows" if former else "has left the cache",
        )
    return made


def _has_backbone(build: Build) -> bool:
    """Whether it is a detector that spends most of its time in convolutions, though most of its layers are not."""
    return build.model.part is Part.BOXES and describe_onnx(build.model.path).weighted_layers.get("Conv", 0) > 1


def _calibration(gate: Gate) -> list[Arrays]:
    rows = gate.samples.calibration() if gate.calibrated else []
    if gate.calibrated and not rows:
        raise RequestError(
            "int8 for a convolutional net needs real rows to calibrate on, and others to check on. "
            "Set data.path to some of your data; 100 rows are enough."
        )
    return [{spec.name: feeds[spec.name] for spec in gate.reference.inputs} for feeds in rows]


def _rank(gate: Gate, recipe: Int8Recipe) -> list[str]:
    from pipeline.build.quantise.sensitivity import most_sensitive_first

    batches = gate.samples.calibration()[:RANKING_ROWS] or gate.samples.checks(RANKING_ROWS, gate.device, False)
    return most_sensitive_first(gate.reference, recipe, gate.samples, batches)
