"""A thread pool, and the rank of this process under `torchrun`."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

# Each thread may hold a decoded image of a gigabyte.
_THREAD_COUNT = min(os.process_cpu_count() or 1, 8)


def map_with_prefetch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Map `function` over `items` in order, on threads that run a few items ahead."""
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        yield from pool.map(function, items, buffersize=2 * _THREAD_COUNT)


@contextmanager
def limit_library_threads() -> Iterator[None]:
    """Run BLAS and OpenCV on one thread. On small arrays, their pools only waste the cores."""
    import cv2
    from threadpoolctl import threadpool_limits

    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        with threadpool_limits(1, "blas"):
            yield
    finally:
        cv2.setNumThreads(thread_count)


def get_process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def get_rank() -> int:
    return int(os.environ.get("RANK", 0)) if get_process_count() > 1 else 0


def get_local_rank() -> int:
    """Return the rank of this process on its machine, which is also its GPU index."""
    return int(os.environ.get("LOCAL_RANK", 0))


def is_main_process() -> bool:
    return get_rank() == 0
