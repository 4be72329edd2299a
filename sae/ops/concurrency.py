"""Prefetching in threads, with bounded memory."""

import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager


class WeightedSemaphore:
    """A first-come, first-served semaphore with weights. A request above `capacity` waits for exclusive access."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._acquired_amount = capacity, 0
        self._queue_lock, self._release_condition = threading.Lock(), threading.Condition()

    def acquire(self, amount: int) -> None:
        """Block until `amount` is available, and acquire it."""
        # A waiter keeps the queue lock, so that a stream of small requests cannot starve a large one.
        with self._queue_lock, self._release_condition:
            self._release_condition.wait_for(
                lambda: not self._acquired_amount or self._acquired_amount + amount <= self._capacity
            )
            self._acquired_amount += amount

    def release(self, amount: int) -> None:
        with self._release_condition:
            self._acquired_amount -= amount
            self._release_condition.notify()

    @contextmanager
    def reserve_amount(self, amount: int) -> Iterator[None]:
        """Acquire `amount` for the duration of the block."""
        self.acquire(amount)
        try:
            yield
        finally:
            self.release(amount)


def iterate_results[T](tasks: Iterable[Future[T]], buffer_size: int) -> Generator[T]:
    """Yield the results of `tasks` in order, keeping `buffer_size` more tasks submitted. Cancel those on exit.

    `tasks` must submit lazily. Unlike with `Executor.map`, the caller can attach callbacks and insert completed
    futures.
    """
    pending_tasks: deque[Future[T]] = deque()
    try:
        for task in tasks:
            pending_tasks.append(task)
            if len(pending_tasks) > buffer_size:
                yield pending_tasks.popleft().result()
        while pending_tasks:
            yield pending_tasks.popleft().result()
    finally:
        for task in pending_tasks:
            task.cancel()


def prefetch_items[T](items: Iterator[T]) -> Iterator[T]:
    """Yield `items`, none of which may be None, computing each in a thread while the previous one is in use."""
    with ThreadPoolExecutor(1) as pool:
        next_future = pool.submit(lambda: next(items, None))
        while (item := next_future.result()) is not None:
            next_future = pool.submit(lambda: next(items, None))
            yield item
