"""`task.template`: a prompt put together from a row's columns."""

import re
from dataclasses import dataclass, replace
from typing import Self

from pipeline.data.dataset import Dataset
from pipeline.data.rows import Rows
from pipeline.errors import RequestError

#: `str.format` would also look up attributes and indices, and cannot name a column such as "a.b" or "0".
PART = re.compile(r"\{\{|\}\}|\{(?P<column>[^{}]*)\}|[{}]|\\\\?[nt]")
#: A command line has no easy way to hold a line break.
ESCAPES = {"{{": "{", "}}": "}", r"\n": "\n", r"\t": "\t", r"\\n": r"\n", r"\\t": r"\t"}
BRACES = "Write {COLUMN} for a column's value, and {{ or }} for a brace itself."


@dataclass(frozen=True)
class PromptTemplate:
    #: The text before, between and after the columns.
    texts: tuple[str, ...]
    columns: tuple[str, ...]

    @classmethod
    def parse(cls, template: str) -> Self:
        texts, columns, end = [""], [], 0
        for part in PART.finditer(template):
            texts[-1] += template[end : part.start()]
            end = part.end()
            if part["column"]:
                columns.append(part["column"])
                texts.append("")
            elif part[0] in ESCAPES:
                texts[-1] += ESCAPES[part[0]]
            else:
                raise RequestError(f"task.template has a stray '{part[0]}' at character {part.start() + 1}. {BRACES}")
        if not columns:
            raise RequestError(f"task.template names no column, so all rows would get one prompt. {BRACES}")
        texts[-1] += template[end:]
        return cls(tuple(texts), tuple(columns))

    def for_data(self, data: Dataset) -> Self:
        """The template with the data's own spelling of each column."""
        if data.chosen_columns:
            raise RequestError("task.template names the columns to read. Remove data.column.")
        try:
            return replace(self, columns=tuple(map(data.column, self.columns)))
        except RequestError as error:
            raise RequestError(f"Cannot fill task.template. {error} {BRACES}") from error

    def fill(self, rows: Rows, max_cell_bytes: int) -> list[str]:
        cells = [rows.texts(column, max_cell_bytes) for column in self.columns]
        return [
            self.texts[0] + "".join(cell + text for cell, text in zip(row, self.texts[1:], strict=True))
            for row in zip(*cells, strict=True)
        ]
