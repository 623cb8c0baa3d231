"""Make an iterator's next items on other threads, while the last one is being used."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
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


def map_on_threads(work: Callable[[T], R], items: Iterable[T], threads: int, most_queued: int) -> Generator[R]:
    """The results in the order of the items. Unlike a pool's own `map`, it does not take all items at once."""
    queued = deque[Future[R]]()
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            queued.append(pool.submit(work, item))
            while queued and (len(queued) > most_queued or queued[0].done()):
                yield queued.popleft().result()
        while queued:
            yield queued.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
