"""`embed` on two columns: each text is embedded on its own, and the row gets the similarity of the two."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from pipeline.build.build import Build
from pipeline.build.graph import Graph
from pipeline.build.inputs import fixed_batch_of
from pipeline.data.dataset import Dataset
from pipeline.data.rows import Rows
from pipeline.errors import RequestError
from pipeline.models.model import Arrays, Model
from pipeline.tasks.batches import Encoded, Positions, RowContent, filled
from pipeline.tasks.embed import Embed
from pipeline.tasks.pairs import choosing
from pipeline.tasks.ranks import note_missing_groups
from pipeline.tasks.sentence_files import SentenceFiles, lacking
from pipeline.tasks.similarity import MEASURES, SIDES, ComparesPairs, Similarity, pair_in
from pipeline.tasks.workload import LoopWorkload, Workload, WorkloadRequest

#: What leads the names of the second text's tensors. The first text's are the batch's own, and calibrate a build.
SECOND = ":second:"
#: A model's prompts for what is searched, in sentence-transformers' order.
PASSAGE_PROMPTS = ("document", "passage", "corpus")
KEPT_BYTES = 32 << 20

#: For each open graph, the vectors that it has given, by side and tokens. A graph serves one thread at a time.
_VECTORS = WeakKeyDictionary[Graph, dict[tuple[str, bytes], Any]]()


@dataclass
class EmbedPairs(ComparesPairs, Embed):
    #: Where rows are ranked, a query is in many rows, and a passage may be too.
    _keeps_vectors = False

    def prepare(self, model: Model, data: Dataset | None) -> None:
        if not (pair := pair_in(data) if data else self.list_columns(model)):
            raise RequestError("Which columns hold the query and the passage? Set 'data.column=[QUERY,PASSAGE]'.")
        home, group = model.origin or model.assets, data.group_column if data else None
        settings = SentenceFiles.read(home).settings if home else {}
        if (measure := settings.get("similarity_fn_name") or "cosine") not in list(MEASURES):
            raise lacking(home or model.path, f"similarity_fn_name={measure}")
        self.similarity, self._keeps_vectors = Similarity(tuple(pair), group, measure), group is not None
        self._sides = self._with_prompts(settings.get("prompts") or {}, is_search=group is not None)
        for side, column in zip(self._sides, pair, strict=True):
            side.prepare(model, choosing([column], data))
        self.encoder = replace(self._sides[0].encoder, columns=tuple(pair))
        self._postprocess = self._sides[0]._postprocess
        self.prompts = [side.encoder.prompt for side in self._sides]

    def _with_prompts(self, prompts: Mapping[str, Any], is_search: bool) -> list[Embed]:
        """A task for each column. In a search they take the model's prompts for queries and for passages."""
        first = second = Embed(self.max_length, self.prompt, self.prompt_name, self.normalize)
        if is_search and self.prompt is None and not self.prompt_name:
            first = replace(first, prompt=str(prompts.get("query") or ""))
        if self.passage_prompt is not None or is_search:
            own = next(filter(None, map(prompts.get, PASSAGE_PROMPTS)), "")
            prompt = str(own) if self.passage_prompt is None else self.passage_prompt
            second = replace(second, prompt=prompt, prompt_name=None)
        return [first, replace(second)]

    def deciding_settings(self) -> dict[str, Any]:
        return {"the prompts of the two columns": self.prompts, "the similarity": self.similarity.measure}

    def row_content(self, rows: Rows) -> RowContent:
        note_missing_groups(rows, self.similarity.group)
        return self.encoder.row_content(rows)

    def encode(self, rows: Rows) -> Encoded:
        note_missing_groups(rows, self.similarity.group)
        first, second = (side.encode(rows) for side in self._sides)
        assert first.truncated is not None and second.truncated is not None

        def feeds(positions: Positions) -> Arrays:
            return first.feeds(positions) | {SECOND + name: array for name, array in second.feeds(positions).items()}

        groups = list(zip(first.groups, second.groups, strict=True)) if first.groups and second.groups else None
        return Encoded(np.maximum(first.costs, second.costs), feeds, groups, first.truncated | second.truncated)

    def infer(self, graph: Graph, feeds: Arrays) -> Arrays:
        first = {name: array for name, array in feeds.items() if not name.startswith(SECOND)}
        second = {name.removeprefix(SECOND): feeds[name] for name in feeds.keys() - first.keys()}
        # The batch from which a table with no rows gets its columns has one text.
        sides = zip(SIDES, self._sides, (first, second or first), strict=True)
        return {name: self._vectors(name, side, graph, own) for name, side, own in sides}

    def _vectors(self, name: str, side: Embed, graph: Graph, feeds: Arrays) -> Any:
        if not self._keeps_vectors:
            return side.infer(graph, feeds)["embedding"]
        ids, known = feeds["input_ids"], _VECTORS.setdefault(graph, {})
        masks = feeds["attention_mask"] > 0 if "attention_mask" in feeds else np.ones(ids.shape, bool)
        keys = [(name, row[mask].tobytes()) for row, mask in zip(ids, masks, strict=True)]
        found = {key: known.pop(key) for key in dict.fromkeys(keys) if key in known}
        if new := {key: at for at, key in enumerate(keys) if key not in found}:
            chosen = {input_name: array[list(new.values())] for input_name, array in feeds.items()}
            vectors = side.infer(graph, filled(chosen, fixed_batch_of(graph.inputs)))["embedding"]
            found |= zip(new, map(np.copy, vectors), strict=False)
        # Those used longest ago come first, and go first.
        known |= found
        while len(known) * (found[keys[0]].nbytes + len(keys[0][1])) > KEPT_BYTES:
            del known[next(iter(known))]
        return np.stack([found[key] for key in keys])

    def workload(self, build: Build, request: WorkloadRequest) -> Workload:
        """A row is both of its texts. The same rows come round again, so no vector is kept."""
        usual, task = super().workload(build, request), copy.copy(self)
        task._keeps_vectors = False
        return LoopWorkload(usual.batches, usual.batch_size, usual.facts, task) if request.data else usual

    def reference(self, model: Model, rows: Rows) -> dict[str, list[Any]] | None:
        if self.why_no_reference(model):
            return None
        first, second = ((side.reference(model, rows) or {})["embedding"] for side in self._sides)
        return {"similarity": _their_similarities(first, second, self.similarity.measure, model)}


def _their_similarities(first: Sequence[Any], second: Sequence[Any], measure: str, model: Model) -> list[Any]:
    import torch

    sides = [torch.tensor(np.array(vectors)) for vectors in (first, second)]
    if model.part:
        return torch.cosine_similarity(sides[0], sides[1]).tolist()
    from sentence_transformers import SimilarityFunction

    return list(SimilarityFunction.to_similarity_pairwise_fn(measure.removesuffix("_product"))(*sides).tolist())
