"""How often a job predicted each label, from which `pipeline history` sees the shares move."""

from collections import Counter

import pyarrow as pa

from pipeline.records.past import OTHER_LABELS
from pipeline.tasks.base import Task

#: A record names the commonest labels. Any of the rest has under 1% of the count.
MOST_LABELS = 100
#: Past this many, a column of a user's task is free text, and no labels.
MOST_DISTINCT = 50_000
LONGEST_LABEL = 200


class LabelCounts:
    """Counts classes, the labels of entities or objects, or a transcript's language. Other tasks have no counts."""

    def __init__(self, task: Task) -> None:
        self._classes = set(task.class_names() or ())
        self._has_classes = task.classifies or bool(self._classes)
        #: The count of each label so far.
        self.every = Counter[str]()

    def add(self, results: pa.Table) -> None:
        """`results` has the task's own columns, which are null in a row that failed."""
        if len(self.every) > MOST_DISTINCT or (labels := self._labels(results)) is None:
            return
        if not (pa.types.is_string(labels.type) or pa.types.is_large_string(labels.type)):
            return
        # A regression model has class names, and predicts none of them.
        known = self._classes if "prediction" in results.schema.names else set()
        for found in labels.value_counts().to_pylist():
            if (label := found["values"]) is not None and (label in known or not known):
                self.every[label[:LONGEST_LABEL]] += found["counts"]

    def counts(self) -> dict[str, int]:
        """The commonest first, whatever the order of the rows."""
        if len(self.every) > MOST_DISTINCT:
            return {}
        ranked = sorted(self.every.items(), key=lambda each: (-each[1], each[0]))
        kept = dict(ranked[:MOST_LABELS])
        if rest := sum(count for _, count in ranked[MOST_LABELS:]):
            kept[OTHER_LABELS] = kept.get(OTHER_LABELS, 0) + rest
        return kept

    def _labels(self, results: pa.Table) -> pa.Array | pa.ChunkedArray | None:
        if self._has_classes and "prediction" in results.schema.names:
            return results["prediction"]
        for column in results.columns:
            item = column.type.value_type if pa.types.is_list(column.type) else column.type
            if item != column.type and pa.types.is_struct(item) and (place := item.get_field_index("label")) >= 0:
                return column.combine_chunks().flatten().flatten()[place]
        return results["language"] if "language" in results.schema.names else None
