"""What the examples give, in a form that rounding moves only a little, and whether that has moved too far.

A label or a reply can flip on a tie, and a sampled one on any bit. So scores are compared, and not what they choose.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.build.build import Build
from pipeline.build.convert import FULL_PRECISIONS
from pipeline.build.decoder.graph import DecoderGraph
from pipeline.build.graph import Graph
from pipeline.build.inputs import fixed_batch_of
from pipeline.build.parity import MAX_REDUCED_CER, Parity, character_errors, compare
from pipeline.config.schema import ParityConfig
from pipeline.data.rows import Rows
from pipeline.devices.cpu import cpu_flags, cpu_name, int8_overflows
from pipeline.errors import RunError
from pipeline.frozen.stored import StoredBuild
from pipeline.generation.vocabulary import passages
from pipeline.models.model import Arrays
from pipeline.tasks.base import AUDIO_S, RowError, Task
from pipeline.tasks.batches import filled

#: Of one output for one row. A longer one is sampled evenly.
MOST_VALUES = 2048
#: A language model scores this many continuations of this many tokens, each after as many.
CONTINUATIONS, TOKENS = 4, 6
#: The largest error over the largest value at a lower precision. A cosine alone misses a change of scale.
MAX_REDUCED_ERROR, MAX_REDUCED_LOG_ERROR = 0.25, 0.1
#: The gate's limits are for a dozen clips. In three, one word weighs more.
MAX_CER, MAX_CER_REDUCED = MAX_REDUCED_CER, 0.1
#: A voice rounds each phoneme to whole frames, which shifts all that follows. Its loudness over time still holds.
LOUDNESS_PARTS, MIN_LOUDNESS_COSINE, MAX_DURATION_ERROR = 16, 0.95, 0.1
WAV_HEADER_BYTES = 44
#: The answers of the tasks that make one pass, before any choice among them.
SCORES = ("logits", "embedding", "pred_boxes")


def answers_of(task: Task, graph: Graph, example: pa.Table) -> list[Arrays]:
    """Each row runs alone, so that no number of streams or size of batch counts."""
    if isinstance(graph, DecoderGraph):
        return _likelihoods(graph)
    encoded = task.encode(rows := Rows(example))
    if rows.problems:
        raise RowError(f"A built-in example cannot be run: {next(iter(rows.problems.values()))}.")
    batches = (filled(encoded.feeds(np.array([at])), fixed_batch_of(graph.inputs)) for at in range(len(rows)))
    return [_steady(task.name, task.infer(graph.checking(), feeds)) for feeds in batches]


def repeated(first: Sequence[Arrays], second: Sequence[Arrays]) -> list[Arrays]:
    """The outputs on which two runs agree. A graph may draw random numbers, or give no finite value for noise."""

    def holds(name: str) -> bool:
        with suppress(RunError):
            return compare([{name: row[name]} for row in first], second, "").max_error <= ParityConfig.max_error
        return False

    kept = list(filter(holds, first[0]))
    return [{name: row[name] for name in kept} for row in first]


def machine_of(build: Build, packages: Sequence[str]) -> dict[str, Any]:
    found = {"cpu": cpu_name(), "int8 overflows": int8_overflows(cpu_flags())}
    found |= {"device": build.device.name, "driver": build.device.facts.driver}
    for package in packages:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


def check_answers(stored: StoredBuild, build: Build, task: Task, graph: Graph) -> None:
    """Raise if the examples no longer give what they gave."""
    is_reduced = build.target.precision not in FULL_PRECISIONS or bool(stored.options.get("encoder_s"))
    actual = answers_of(task, graph, stored.example)
    try:
        moved = _how_moved(stored, actual, is_reduced)
    except (RunError, KeyError):
        moved = "they have other shapes, or values that are not finite"
    if moved:
        now = machine_here(stored, build)
        changes = [
            f"{key} was {was}, and is {now.get(key)}" for key, was in stored.machine.items() if now.get(key) != was
        ]
        raise RunError(
            f"The exported {stored.model.name} gives other answers to its examples here: {moved}. "
            f"{''.join(f'The {change}. ' for change in changes)}"
            "Install the versions that it was exported with, or export a run that was made on this machine."
        )


def machine_here(stored: StoredBuild, build: Build) -> dict[str, Any]:
    return machine_of(build, [name for name in stored.machine if name not in machine_of(build, ())])


def _how_moved(stored: StoredBuild, actual: Sequence[Arrays], is_reduced: bool) -> str | None:
    expected = stored.answers
    if not expected[0]:
        return None
    if stored.task == "transcribe":
        cer = character_errors(*([str(row["text"][0]) for row in side] for side in (expected, actual)))
        most = max(stored.limits.max_cer or 0, MAX_CER_REDUCED if is_reduced else MAX_CER)
        return f"the character error rate is {cer:.3f}, and the limit is {most:g}" if cer > most else None
    if stored.task == "speak":
        loudness = compare([{"loudness": row["loudness"]} for row in expected], actual, "")
        lengths = compare([{"seconds": row["seconds"]} for row in expected], actual, "")
        parity = replace(loudness, max_error=lengths.max_error)
        most_error, least_cosine = MAX_DURATION_ERROR, MIN_LOUDNESS_COSINE
    else:
        parity, (most_error, least_cosine) = compare(expected, actual, ""), _limits(stored, is_reduced)
    if parity.max_error > most_error:
        return f"the largest error is {parity.max_error:.2g} of the largest value, and the limit is {most_error:g}"
    if parity.cosine < least_cosine:
        return f"the mean cosine is {parity.cosine:.6g}, and the limit is {least_cosine:g}"
    return None


def _limits(stored: StoredBuild, is_reduced: bool) -> tuple[float, float]:
    """The largest error and the least cosine. A run may have loosened the gate's, and tighter ones refuse rounding."""
    most = max(stored.limits.max_error, ParityConfig.max_error)
    least = min(stored.limits.min_cosine, ParityConfig.min_cosine)
    if not is_reduced:
        return most, least
    if stored.task == "generate":
        return max(most, MAX_REDUCED_LOG_ERROR), least
    # Two machines round apart, so they may be twice as far from each other as the gate found either from the source.
    gate = stored.build.parity or Parity(0, 1, 0, "")
    return max(most, MAX_REDUCED_ERROR, 2 * gate.max_error), 2 * min(least, gate.cosine) - 1


def _likelihoods(graph: DecoderGraph) -> list[Arrays]:
    """The log-probabilities of fixed text, which neither sampling nor a chat template that tells the date touches."""
    count = max(1, min(TOKENS, (graph.context - 1) // 2))
    texts = passages()[:CONTINUATIONS]
    prompts = [graph.vocabulary.encode(text, True)[:count] for text in texts]
    replies = [[graph.vocabulary.encode(text, False)[count : 2 * count]] for text in texts]
    scores = graph.score(prompts, replies)
    return [
        {"tokens": np.array([str([prompt, reply])]), "log_probability": np.array([score], np.float32)}
        for prompt, reply, score in zip(prompts, replies, scores, strict=True)
    ]


def _steady(task: str, answer: Arrays) -> Arrays:
    if task == "transcribe":
        return {"text": answer["prediction"][:1].astype(str)}
    if task == "speak":
        samples = np.frombuffer(answer["audio"][0], "<i2", offset=WAV_HEADER_BYTES).astype(np.float32)
        loudness = [np.sqrt(np.square(part).sum()) for part in np.array_split(samples, LOUDNESS_PARTS)]
        return {"loudness": np.array([loudness]), "seconds": answer[AUDIO_S][:1]}
    kept = {name: _flat(value) for name, value in answer.items() if task == "tensors" or name in SCORES}
    # Some detectors order their queries by scores that nearly tie.
    kept = {name: np.sort(value) if task == "detect_objects" else value for name, value in kept.items()}
    return {name: value[None, :: -(-value.size // MOST_VALUES)] for name, value in kept.items() if value.size}


def _flat(output: Any) -> NDArray[Any]:
    if isinstance(output, list) or (output.dtype == object and output.size and not isinstance(output.flat[0], str)):
        # The first row's own array, or its map of probabilities.
        output = list(output[0].values()) if isinstance(output[0], dict) else output[0]
    flat = np.ravel(output)
    return flat.astype(str if flat.dtype.kind in "OU" else np.float32)
