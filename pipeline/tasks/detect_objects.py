"""The objects in each image, with their labels, scores and boxes."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from pipeline.build.build import Build
from pipeline.build.graph import Graph
from pipeline.build.parity import Parity, compare
from pipeline.build.queries import BOXES, LOGITS, in_same_order
from pipeline.config.rules import rule
from pipeline.data.dataset import Dataset
from pipeline.data.rows import Rows
from pipeline.devices.device import Device
from pipeline.errors import UnsupportedError
from pipeline.models.image_processor import processor_settings
from pipeline.models.language import architecture_of, config_of, labels_of
from pipeline.models.model import Arrays, Format, Model, Part
from pipeline.models.onnx_file import describe_onnx
from pipeline.models.processing import AS_BYTES
from pipeline.models.reader import with_part
from pipeline.tasks.base import RowError, RunFacts, Task
from pipeline.tasks.batches import Batching, Encoded, Positions
from pipeline.tasks.box_scores import BoxScorer
from pipeline.tasks.boxes import DECODINGS, Decoding, Objects, found_in, objects_column
from pipeline.tasks.image_requests import bare_graph_warning, why_bare_graph
from pipeline.tasks.image_task import ImageTask
from pipeline.tasks.images import IMAGE_COST, image_column, load_image, opened_image
from pipeline.tasks.scoring import Scorer
from pipeline.tasks.workload import TuningHints, Workload, WorkloadRequest

PIXELS, MASK = "pixel_values", "pixel_mask"
#: Beside a batch's pixels: each upright image's width and height, then the height and width of its pixels.
SIZES = ":sizes"
#: Each image's best candidate, so that the reference check has something to compare where nothing is found.
BEST = ":best"
ORIENTATION = 0x0112
#: Rounding decides the order of scores this close, and which side of the threshold they fall on.
TIED_WITHIN = 1e-5


@dataclass
class DetectObjects(ImageTask):
    name = "detect_objects"

    threshold: float = field(default=0.5, metadata=rule(least=0, most=1))

    @classmethod
    def suits(cls, config: Mapping[str, Any]) -> bool:
        return architecture_of(config).endswith("ForObjectDetection") and "text_config" not in config

    @classmethod
    def matches(cls, model: Model) -> bool:
        if not _takes_pixels(model) or not cls.suits(config_of(model)):
            return False
        return model.format is not Format.ONNX or BOXES in (each.name for each in describe_onnx(model.path).outputs)

    @classmethod
    def objection(cls, model: Model, options: Mapping[str, Any], run: RunFacts) -> str | None:
        why = None if "threshold" in options else why_bare_graph(run)
        return why and bare_graph_warning(why)

    def check_data(self, config: Mapping[str, Any], data: Dataset) -> None:
        _decoding(config)
        image_column(data)
        if data.label_column:
            BoxScorer.check(data)

    def for_model(self, model: Model) -> tuple[Task, Model]:
        config = config_of(model)
        self._decode = _decoding(config)
        if not _takes_pixels(model):
            inputs = ", ".join(spec.name for spec in model.inputs)
            raise UnsupportedError(f"A detector takes {PIXELS}, and {model.name} takes {inputs}. Use task=tensors.")
        self._labels = labels_of(config)
        return self, with_part(model, Part.BOXES)

    def prepare(self, model: Model, data: Dataset | None) -> None:
        if data:
            self.check_data(config_of(model), data)
        if model.assets and processor_settings(model.assets).get("pad_size"):
            raise UnsupportedError(
                f"The image processor of {model.name} has a pad_size, and detect_objects pads no image. "
                "Remove that setting, or use task=tensors."
            )
        super().prepare(replace(model, inputs=tuple(spec for spec in model.inputs if spec.name == PIXELS)), data)
        self._mask = next((spec for spec in model.inputs if spec.name == MASK), None)

    def encode(self, rows: Rows) -> Encoded:
        encoder = self.encoder
        uris, sources = encoder.files.uris(rows), encoder.files.contents(rows)

        def feeds(positions: Positions, in_bytes: bool = False) -> Arrays:
            images = (load_image(sources[at], encoder.max_pixels, uris[at]) for at in positions)
            sizes, each = zip(*((image.size, encoder.pixels(image, in_bytes)) for image in images), strict=True)
            (pixels,) = (made := encoder.stacked(each, in_bytes)).values()
            made[SIZES] = np.array([(*size, *pixels.shape[2:]) for size in sizes])
            if self._mask:
                stated = zip((self._mask.shape or "bhw")[1:], pixels.shape[2:], strict=True)
                shape = [axis if isinstance(axis, int) else size for axis, size in stated]
                made[MASK] = np.ones((len(pixels), *shape), self._mask.dtype or "int64")
            return made

        # Padding would change a convolution's answers at the edge, mask or not, so only equal sizes share a batch.
        groups = None if encoder.preprocess.is_uniform else [self._size_key(source) for source in sources]
        return Encoded(np.full(len(rows), 4 * IMAGE_COST), feeds, groups, feeds_in_bytes=partial(feeds, in_bytes=True))

    def batching(self, weights: int, device: Device, max_rows: int | None, fixed_rows: int | None) -> Batching:
        # Each image is so much work that a few keep a stream busy.
        return replace(super().batching(weights, device, max_rows, fixed_rows), rows_per_stream=4)

    def infer(self, graph: Graph, feeds: Arrays) -> Arrays:
        pixels = feeds[PIXELS if PIXELS in feeds else PIXELS + AS_BYTES]
        if SIZES in feeds and (feeds[SIZES][:, 2:] != pixels.shape[2:]).any():
            # A load scenario pads the requests that arrive together.
            alone = [self.infer(graph, _unpadded(feeds, row, graph)) for row in range(len(feeds[SIZES]))]
            return {name: np.concatenate([each[name] for each in alone]) for name in alone[0]}
        return self.answer(feeds, graph.run(_without_sizes(feeds)))

    def answer(self, feeds: Arrays, outputs: Arrays) -> Arrays:
        classes = len(self._labels) + self._decode.has_no_object
        if BOXES not in outputs or np.shape(outputs.get(LOGITS, ()))[2:] != (classes,):
            raise UnsupportedError(
                f"The model does not give {BOXES}, and {LOGITS} for the {len(self._labels)} labels of its "
                "config.json. Correct id2label there, or use task=tensors."
            )
        answer = {name: np.asarray(outputs[name], np.float32) for name in (LOGITS, BOXES)}
        return answer | {SIZES: feeds[SIZES] if SIZES in feeds else np.ones((len(answer[BOXES]), 4), np.int64)}

    def columns(self, answer: Arrays) -> dict[str, Any]:
        sized = zip(self._candidates(answer), answer[SIZES][:, :2].astype(np.float32), strict=True)
        images = [found._replace(boxes=found.boxes * np.tile(size, 2)) for found, size in sized]
        return {
            "objects": objects_column([found.above(self.threshold) for found in images], self._labels),
            BEST: objects_column([Objects(*(part[:1] for part in found)) for found in images], self._labels),
        }

    def compare(self, expected: Sequence[Arrays], actual: Sequence[Arrays], origin: str) -> Parity:
        """`agreement` is the share of both sides' objects that the other side has too. With none, the cosine counts."""
        actual = list(map(in_same_order, expected, actual))
        parity = compare(list(map(_without_sizes, expected)), actual, origin)
        found: list[bool] = []
        for wanted, got in zip(expected, actual, strict=True):
            for one, other in zip(self._candidates(wanted), self._candidates(got), strict=True):
                found += found_in(one, other, self.threshold) + found_in(other, one, self.threshold)
        return replace(parity, agreement=float(np.mean(found)), agrees_on="boxes") if found else parity

    def reference(self, model: Model, rows: Rows) -> dict[str, list[Any]] | None:
        """The processor's own post-processing of each image, run alone."""
        if model.format is not Format.TRANSFORMERS:
            return None
        import torch

        from pipeline.models.transformers_folder import load_transformers

        module: Any = load_transformers(replace(model, part=None)).module
        columns: dict[str, list[Any]] = {"objects": [], BEST: []}
        for processor, inputs, (width, height) in self._reference_inputs(model, rows):
            with torch.no_grad():
                outputs = module(**inputs)
            (found,) = processor.post_process_object_detection(outputs, -1, [(height, width)])
            triples = sorted(zip(*(found[key].tolist() for key in ("scores", "labels", "boxes")), strict=True))
            objects = [{"label": module.config.id2label[n], "score": p, "box": box} for p, n, box in triples[::-1]]
            kept = [each for each in objects if each["score"] > self.threshold - TIED_WITHIN]
            scores = [each["score"] for each in objects]
            columns["objects"].append(None if _has_tie([*scores[: len(kept)], self.threshold]) else kept)
            columns[BEST].append(None if _has_tie(scores[:2]) else objects[:1])
        return columns

    def scorer(self, data: Dataset, skip_unknown: bool) -> Scorer:
        return BoxScorer(data, self._labels, skip_unknown)

    def workload(self, build: Build, request: WorkloadRequest) -> Workload:
        made = super().workload(build, request)
        return made if request.under_load else replace(made, batches=list(map(_without_sizes, made.batches)))

    def tuning_hints(self, model: Model, data: Dataset | None) -> TuningHints:
        return TuningHints(first_batch_size=1, trial_rows=16)

    def _candidates(self, answer: Arrays) -> list[Objects]:
        return list(map(self._decode, answer[LOGITS], answer[BOXES]))

    def _size_key(self, source: Any) -> Hashable:
        """Equal for images whose upright sizes are equal. One that cannot be read fails later, as its own row."""
        try:
            with opened_image(source, self.encoder.max_pixels) as image:
                return image.size, image.format, image.getexif().get(ORIENTATION)
        except RowError:
            return None


def _has_tie(falling: Sequence[float]) -> bool:
    return bool((np.diff(falling) > -TIED_WITHIN).any())


def _takes_pixels(model: Model) -> bool:
    return {spec.name for spec in model.inputs} - {MASK} == {PIXELS}


def _decoding(config: Mapping[str, Any]) -> Decoding:
    if config.get("model_type") not in DECODINGS or not DetectObjects.suits(config):
        raise UnsupportedError(
            f"detect_objects does not know how to read boxes from {architecture_of(config) or 'this model'} "
            f"(model_type {config.get('model_type')}). It knows the detectors of {', '.join(DECODINGS)}. "
            "Use task=tensors for the raw outputs."
        )
    return DECODINGS[config["model_type"]]


def _without_sizes(arrays: Arrays) -> Arrays:
    return {name: array for name, array in arrays.items() if name != SIZES}


def _unpadded(feeds: Arrays, row: int, graph: Graph) -> Arrays:
    height, width = feeds[SIZES][row, 2:]
    free = [spec.name for spec in graph.inputs if not (spec.shape and isinstance(spec.shape[-1], int))]
    free += [name + AS_BYTES for name in free]
    return {name: one[[row]][..., :height, :width] if name in free else one[[row]] for name, one in feeds.items()}
