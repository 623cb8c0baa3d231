"""Make an iterator's next item on another thread, while the last one is being used."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
_END: Any = object()


def one_ahead(items: Iterator[T]) -> Generator[T]:
    """The same items and errors, in the same order. Closing it waits for the thread, and then closes `items`."""
    try:
        with ThreadPoolExecutor(1, "ahead") as pool:
            following = pool.submit(next, items, _END)
            while (item := following.result()) is not _END:
                following = pool.submit(next, items, _END)
                yield item
    finally:
        if isinstance(items, Generator):
            items.close()
