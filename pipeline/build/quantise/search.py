"""Choose the int8 recipe, and do as little more as it takes to pass the gate."""

import logging
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.build.build import Build
from pipeline.build.export import cached_rewrite, rewrite_key, rewritten
from pipeline.build.gate import Gate
from pipeline.build.quantise.recipe import Int8Recipe as Int8Recipe
from pipeline.cache.store import cache_folder, cached_fact, key_of
from pipeline.config.schema import ParityConfig
from pipeline.devices.cpu import cpu_flags, int8_overflows
from pipeline.errors import UnsupportedError
from pipeline.models.end_token import READS_END_TOKEN
from pipeline.models.model import Part
from pipeline.models.onnx_file import describe_onnx

if TYPE_CHECKING:
    from pipeline.build.quantise.quantiser import Quantiser

log = logging.getLogger(__name__)

INT8_VERSION = 1

#: Whether an interrupted job has saved rows that this build made.
HasSavedRows = Callable[[Build], bool]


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


def to_int8(
    build: Build, gate: Gate, limits: ParityConfig, earlier: Any = None, has_saved_rows: HasSavedRows | None = None
) -> Build:
    """The build, quantised to int8. The result may still miss the limits; the caller enforces them.

    `earlier` is the `int8` note of the build whose results an update would keep. That build stays while it passes.
    """
    recipe = choose_recipe(build)
    if gate.samples.origin == "data" and _has_backbone(build):
        recipe = Int8Recipe("backbone", int8_overflows(cpu_flags()))
    gate.calibrated = recipe.is_calibrated
    with _Search(build, gate, limits, recipe, has_saved_rows) as search:
        if not search.is_own_note(earlier):
            return search.afresh()
        if (former := search.described_by(earlier)) and search.passes(former):
            return former
        if (made := search.afresh()).model.sha256 != earlier["key"] and search.passes(made):
            log.warning(
                "The earlier int8 build %s, so new rows get another. For one build throughout, run once with "
                "job.overwrite=true and no job.update.",
                "misses the gate on today's rows" if former else "has left the cache",
            )
        return made


@dataclass
class _Search:
    build: Build
    gate: Gate
    limits: ParityConfig
    recipe: Int8Recipe
    has_saved_rows: HasSavedRows | None
    _stack: ExitStack = field(default_factory=ExitStack)

    def __enter__(self) -> "_Search":
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def afresh(self) -> Build:
        """The plain build, else the adjusted one, else that with its worst layers in float."""
        if self.passes(plain := self._made([], is_adjusted=False)):
            return plain
        key = key_of("adjusted, with float layers", plain.identity(), self.gate.identity(), self.limits)
        found = self._made(cached_fact(key, partial(self._float_layers, plain)), is_adjusted=True)
        found = self._of_saved_rows(found) or found
        return replace(found, cache_hit=found.cache_hit and not self.gate.ran)

    def passes(self, made: Build) -> bool:
        return not self._shortfall(made)

    def is_own_note(self, note: Any) -> bool:
        """A note on another model, or a damaged one, is never followed."""
        if not isinstance(note, dict):
            return False
        return note == self._note(note.get("float_layers"), "adjustment" in note, note.get("key"))

    def described_by(self, note: dict[str, Any]) -> Build | None:
        kept, is_adjusted = note["float_layers"], "adjustment" in note
        needs_rows = self.recipe.is_calibrated or is_adjusted
        if not needs_rows or rewrite_key(self.build, self._how(kept, is_adjusted)) == note["key"]:
            return self._made(kept, is_adjusted)
        # The rows that it was made from are gone, so it cannot be made again.
        found = cached_rewrite(self.build, note["key"])
        return found and replace(found, notes={**found.notes, "int8": dict(note)})

    def _float_layers(self, plain: Build) -> list[str]:
        from pipeline.build.quantise.sensitivity import trials, worst_first

        log.info("int8 misses: %s; trying %s", self._shortfall(plain), self.recipe.adjustment)
        kept: list[str] = []
        # At seconds for each row, a search among the layers of these would take hours.
        if self._attempt_passes(kept) or self.recipe.kind in ("backbone", "per_token"):
            return kept
        with trials(self._quantiser, is_adjusted=True) as (names, fidelity):
            ranked = (names[position] for position in worst_first(len(names), fidelity))
            for count in (counts := _counts(len(names))):
                kept += islice(ranked, count - len(kept))
                if count == counts[-1] or self._attempt_passes(kept):
                    break
        return kept

    def _attempt_passes(self, kept: list[str]) -> bool:
        if shortfall := self._shortfall(attempt := self._made(kept, is_adjusted=True)):
            log.info("int8 still misses: %s", shortfall)
            if kept and not attempt.cache_hit:
                shutil.rmtree(attempt.model.path.parent, ignore_errors=True)
        return not shortfall

    def _of_saved_rows(self, found: Build) -> Build | None:
        """The build that a job of the first release was interrupted with. That release made no adjustment."""
        if not self.has_saved_rows or self.has_saved_rows(found) or self.recipe.kind in ("backbone", "per_token"):
            return None
        from pipeline.build.quantise.sensitivity import trials

        def ranking() -> list[str]:
            with trials(self._quantiser, is_adjusted=False) as (names, fidelity):
                return [names[n] for n in sorted(range(len(names)), key=lambda n: fidelity(range(n, n + 1)))]

        ranked = cached_fact(key_of("ranked layers", self.gate.identity(), self.recipe), ranking)
        for kept in (ranked[:count] for count in _counts(len(ranked))):
            model = replace(self.build.model, sha256=rewrite_key(self.build, self._how(kept, is_adjusted=False)))
            if self.has_saved_rows(replace(self.build, model=model)):
                return former if self.passes(former := self._made(kept, is_adjusted=False)) else None
        return None

    def _made(self, kept: Sequence[str], is_adjusted: bool) -> Build:
        def write(source: Path, to: Path) -> None:
            adjusted = f" with {self.recipe.adjustment}" * is_adjusted
            log.info("quantising (%s int8%s, %d layers in float)", self.recipe.kind, adjusted, len(kept))
            self._quantiser.write(source, to, kept, is_adjusted)

        made = rewritten(self.build, self._how(kept, is_adjusted), write)
        return replace(made, notes={**made.notes, "int8": self._note(list(kept), is_adjusted, made.model.sha256)})

    def _how(self, kept: Sequence[str], is_adjusted: bool) -> list[Any]:
        """Cached builds, and the saved rows of jobs that ran them, are filed under this very spelling."""
        recipe = self.recipe
        rows = self.gate.samples.rows_identity() if recipe.is_calibrated or is_adjusted else None
        named = f"Recipe(kind={recipe.kind!r}, reduced_range={recipe.reduced_range})"
        return [INT8_VERSION, named, kept, rows, *[recipe.adjustment] * is_adjusted]

    def _note(self, kept: Any, is_adjusted: bool, key: Any) -> dict[str, Any]:
        recipe = self.recipe
        made = {"recipe": recipe.kind, "reduced_range": recipe.reduced_range, "float_layers": kept, "key": key}
        made |= {"adjustment": recipe.adjustment} if is_adjusted else {}
        return made | {"checksum": key_of(INT8_VERSION, self.build.model.sha256, made)[:16]}

    def _shortfall(self, made: Build) -> str | None:
        return self.gate.measure(made).shortfall(self.limits, is_reduced=True)

    @cached_property
    def _quantiser(self) -> "Quantiser":
        from pipeline.build.quantise.quantiser import Quantiser

        scratch = self._stack.enter_context(tempfile.TemporaryDirectory(dir=cache_folder("builds")))
        return Quantiser(self.gate, self.recipe, Path(scratch))


def _counts(layers: int) -> list[int]:
    """How many layers to keep in float, in the order to try. With more than half of them, a model is not int8."""
    most = layers // 2
    return sorted({min(2**step, most) for step in range(most.bit_length() + 1)} - {0})


def _has_backbone(build: Build) -> bool:
    """Whether it is a detector that spends most of its time in convolutions, though most of its layers are not."""
    return build.model.part is Part.BOXES and describe_onnx(build.model.path).weighted_layers.get("Conv", 0) > 1
