"""Telling what our own jobs wrote from the data that it lies among.

Beside an output that is written into the input's folder lies a hidden mark with its sha256. The output itself is
untouched, and a file that later takes its name is not mistaken for it.
"""

from functools import cache
from pathlib import Path, PurePath
from typing import TypeVar

from pipeline.cache.digest import file_digest
from pipeline.files import replacing
from pipeline.records.run import LOG_NAME, RECORD_NAME, SweepRecord

Named = TypeVar("Named", bound=PurePath)

MARK_SUFFIX = ".output"


def mark_of(output: Named) -> Named:
    return output.with_name(f".{output.name}{MARK_SUFFIX}")


def write_mark(output: Path, sha256: str) -> None:
    """Call it before the output appears. The mark also keeps the digest of the output that is being replaced."""
    known = _digests(mark := mark_of(output))
    earlier = {file_digest(output)}.intersection(known) if known and output.is_file() else ()
    with replacing(mark) as draft:
        draft.write_text("".join(f"{digest}\n" for digest in [*earlier, sha256]))


def own_outputs(files: list[Path], root: Path, output_dir: Path | None) -> set[Path]:
    """Those of the files that are marked, or lie in a folder of runs below `root`."""
    runs = output_dir and output_dir.resolve()

    @cache
    def is_ours(folder: Path) -> bool:
        if folder == root or folder == folder.parent:
            return False
        is_run = (folder / RECORD_NAME).is_file() and (folder / LOG_NAME).is_file()
        is_sweep = (folder / SweepRecord.FILE).is_file() and any(folder.glob(f"*/{RECORD_NAME}"))
        return is_run or is_sweep or folder.resolve() == runs or is_ours(folder.parent)

    def is_marked(file: Path) -> bool:
        return bool(digests := _digests(mark_of(file))) and file_digest(file) in digests

    return {file for file in files if is_ours(file.parent) or is_marked(file)}


def _digests(mark: Path) -> list[str]:
    try:
        return mark.read_text(errors="replace").split()
    except OSError:
        return []
