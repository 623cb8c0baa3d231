"""An output that is a folder of Parquet parts, and the marker that lists them. docs/parts.md has the format."""

import hashlib
import json
import posixpath
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

MARKER, MARKER_FORMAT = "_SUCCESS", 1
PART_NAME = re.compile(r"part-[0-9]{12}-[0-9a-f]{12}\.parquet")


def names_a_folder(output: object) -> bool:
    """Whether `job.output` does. Its spelling alone decides, so that it means the same on every run."""
    return bool(output) and (str(output).endswith("/") or "." not in posixpath.basename(str(output)))


@dataclass(frozen=True)
class PartFile:
    #: The positions, in the input, of its first row and of the one after its last.
    start: int
    stop: int
    size: int
    sha256: str
    #: Of its index, which has each row's key and results.
    index_sha256: str
    #: The results that are not in the index, each with its column in the part.
    in_output: dict[str, str]

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> Self:
        part = cls(**{field.name: stored[field.name] for field in fields(cls)})
        if not PART_NAME.fullmatch(part.name) or not part.span:
            raise ValueError(part.name)
        return part

    @property
    def span(self) -> range:
        return range(self.start, self.stop)

    @property
    def name(self) -> str:
        """With its digest in it, so that a part never takes the place of another."""
        return f"part-{self.start:012}-{self.sha256[:12]}.parquet"

    @property
    def index_name(self) -> str:
        return f"{self.name.removesuffix('.parquet')}.arrows"


@dataclass(frozen=True)
class Marker:
    parts: list[PartFile]
    #: All but the rows that decided the results, and what the int8 search chose.
    settings: dict[str, str]
    int8: dict[str, Any] | None

    @classmethod
    def read(cls, content: bytes) -> Self | None:
        """None if it is damaged, another program's, or of a newer release."""
        try:
            if (stored := json.loads(content))["format"] != MARKER_FORMAT:
                return None
            return cls(list(map(PartFile.read, stored["parts"])), dict(stored["settings"]), stored["int8"])
        except (ValueError, LookupError, TypeError, RecursionError):
            return None

    def content(self) -> bytes:
        parts = [{"name": part.name, **asdict(part)} for part in self.parts]
        known = {"format": MARKER_FORMAT, "rows": self.parts[-1].stop, "settings": self.settings, "int8": self.int8}
        return json.dumps(known | {"parts": parts}, indent=1).encode() + b"\n"

    @property
    def sha256(self) -> str:
        """Of what `sha256sum part-*` prints in the folder."""
        return hashlib.sha256("".join(f"{part.sha256}  {part.name}\n" for part in self.parts).encode()).hexdigest()
