"""transformers' own entities and answers. Each row and each window runs alone, so no padding has a part in them."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from pipeline.models.language import auto_tokenizer, runs_own_code
from pipeline.models.model import Model
from pipeline.tasks.spans import tidy_span


def entities(model: Model, texts: Sequence[str]) -> list[list[dict[str, Any]]]:
    import transformers

    network = _network(transformers.AutoModelForTokenClassification, model)
    tag = transformers.pipeline(
        "token-classification", network, tokenizer=auto_tokenizer(model), device="cpu", aggregation_strategy="first"
    )

    def of(text: str) -> list[dict[str, Any]]:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            groups = tag(text)
        found = []
        for group in groups:
            start, end = tidy_span(text, int(group["start"]), int(group["end"]))
            # The pipeline drops what leads up to a hyphen in any label, not only B- and I-.
            label = {"label": group["entity_group"]} if has_only_prefixes else {}
            if start < end:
                found.append(
                    label | {"text": text[start:end], "start": start, "end": end, "score": float(group["score"])}
                )
        return list(tag.aggregate_overlapping_entities(found))

    has_only_prefixes = all(name[:2] in ("B-", "I-") or "-" not in name for name in network.config.id2label.values())
    return [of(text) for text in texts]


class Answerer:
    """The best span of the model's logits, by trying every one, in the windows that its tokenizer makes."""

    def __init__(self, model: Model, limit: int, overlap: Callable[[int], int], longest: int, no_answer: bool) -> None:
        import transformers

        self._network = _network(transformers.AutoModelForQuestionAnswering, model)
        self._tokenizer = auto_tokenizer(model)
        self._tokenizer.truncation_side = "right"
        self._limit, self._overlap, self._longest, self._no_answer = limit, overlap, longest, no_answer

    def __call__(self, question: str, context: str) -> dict[str, Any]:
        import torch

        tokenizer, spans, nulls = self._tokenizer, [], []
        side = int(tokenizer.padding_side == "right")
        room = self._limit - tokenizer.num_special_tokens_to_add(pair=True) - len(tokenizer.tokenize(question))
        windows = tokenizer(
            *((question, context) if side else (context, question)),
            truncation="only_second" if side else "only_first",
            max_length=self._limit,
            stride=min(self._overlap(room), room - 1),
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        for number, (ids, offsets) in enumerate(zip(windows["input_ids"], windows["offset_mapping"], strict=True)):
            inputs = {name: torch.tensor([windows[name][number]]) for name in tokenizer.model_input_names}
            with torch.no_grad():
                outputs = self._network(**inputs)
            null = ids.index(tokenizer.cls_token_id) if tokenizer.cls_token_id in ids else 0
            places = [null, *(at for at, owner in enumerate(windows.sequence_ids(number)) if owner == side)]
            logits = torch.stack([outputs.start_logits[0, places], outputs.end_logits[0, places]])
            (starts, ends), (p_start, p_end) = logits.tolist(), logits.softmax(dim=1).tolist()
            nulls.append((starts[0] + ends[0], p_start[0] * p_end[0]))
            for first in range(1, len(places)):
                for last in range(first, min(first + self._longest, len(places))):
                    start, end = tidy_span(context, offsets[places[first]][0], offsets[places[last]][1])
                    if start < end:
                        spans.append((starts[first] + ends[last], p_start[first] * p_end[last], start, end))
        total, score, start, end = max(spans)
        if self._no_answer and min(nulls)[0] > total:
            return {"prediction": "", "score": min(nulls)[1]}
        return {"prediction": context[start:end], "score": score, "start": start, "end": end}


def _network(auto_class: Any, model: Model) -> Any:
    trust = {"trust_remote_code": model.trust and runs_own_code(model.path), "weights_only": not model.trust}
    return auto_class.from_pretrained(model.path, dtype="float32", **trust)
