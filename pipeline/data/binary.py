"""NumPy files, and lists of image or audio files."""

import math
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.data.arrays import text_column, to_arrow
from pipeline.data.formats import MEDIA
from pipeline.data.rows import WINDOW_BYTES, WINDOW_ROWS, Reader, Rows, in_windows
from pipeline.errors import RequestError, brief

#: The column that a .npy file's one array becomes.
ARRAY_COLUMN = "input"


def rows_per_window(row_bytes: float) -> int:
    return max(1, min(WINDOW_ROWS, int(WINDOW_BYTES / max(row_bytes, 1))))


@contextmanager
def explained(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, ValueError, OSError, EOFError, zipfile.BadZipFile) as error:
        raise RequestError(f"{path} is truncated, or is not {kind}: {brief(error)}. Save it again.") from error


class FileList(Reader):
    def __init__(self, root: Path, files: Sequence[Path], media: str) -> None:
        # `path` is where a manifest of these files would lie.
        self.path, self.schema = root / media, pa.schema([(MEDIA[media], pa.string())])
        self._names = [file.relative_to(root).as_posix() for file in files]

    def windows(self) -> Iterator[Rows]:
        for window in in_windows(self._names, len):
            yield Rows(pa.table([text_column(window)], schema=self.schema))


class _Array:
    """Reads an array's rows in order, where a memory map would keep every page resident."""

    def __init__(self, file: IO[bytes]) -> None:
        major, _ = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        self.shape, by_column, self.dtype = read_header(file)
        if self.dtype.hasobject or self.dtype.names or not self.shape:
            raise ValueError("it must be a plain array of numbers or text, with rows on its first axis")
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._file, self._whole, self.is_by_column = file, None, by_column
        if by_column:
            self._whole = np.frombuffer(file.read(), self.dtype).reshape(self.shape, order="F")

    def read(self, start: int, count: int) -> NDArray[Any]:
        if self._whole is not None:
            return self._whole[start : start + count]
        return np.frombuffer(self._file.read(count * self.row_bytes), self.dtype).reshape(count, *self.shape[1:])


class NumpyReader(Reader):
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as arrays:
            lengths = {name: array.shape[0] for name, array in arrays.items()}
            self.schema = pa.schema((name, to_arrow(array.read(0, 0)).type) for name, array in arrays.items())
            self.is_read_whole = any(array.is_by_column for array in arrays.values())
        if len(set(lengths.values())) != 1:
            raise RequestError(f"The arrays in {path} differ in their number of rows: {lengths}. Make them equal.")
        self._count = int(next(iter(lengths.values())))

    def count(self) -> int:
        return self._count

    def windows(self) -> Iterator[Rows]:
        with self._open() as arrays:
            step = rows_per_window(sum(array.row_bytes for array in arrays.values()))
            for start in range(0, self._count, step):
                count = min(step, self._count - start)
                yield Rows(pa.table({name: to_arrow(array.read(start, count)) for name, array in arrays.items()}))

    @contextmanager
    def _open(self) -> Iterator[dict[str, _Array]]:
        with explained(self.path, "a NumPy file that can be read"), ExitStack() as stack:
            if self.path.suffix.lower() == ".npz":
                archive = stack.enter_context(zipfile.ZipFile(self.path))
                yield {name.removesuffix(".npy"): _Array(archive.open(name)) for name in archive.namelist()}
            else:
                yield {ARRAY_COLUMN: _Array(stack.enter_context(self.path.open("rb")))}
