"""Runs clients side by side in this process."""

import concurrent.futures
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from sketch_agg.runtime.program import Values
from sketch_agg.runtime.visit import Partial, Visit

Item = TypeVar("Item")


class Threads:
    """A backend with one client on each thread at a time, so memory does not grow with n."""

    def __init__(self, count: int | None = None) -> None:
        self.count = count or len(os.sched_getaffinity(0))
        self._pool = concurrent.futures.ThreadPoolExecutor(self.count, "sketch-agg")

    def run(self, visit: Visit, clients: Sequence[int]) -> Partial:
        partials = [visit.empty() for _ in range(self.count)]
        self.run_clients(
            visit, clients, lambda thread, *result: visit.add(partials[thread], *result)
        )
        return visit.merge(partials)

    def run_clients(
        self, visit: Visit, clients: Sequence[int], deliver: Callable[[int, int, Values], None]
    ) -> None:
        """Calls `deliver(thread, client, values)` on each client's thread as it finishes."""
        _ = visit.shared  # Computed once, before the threads need it.

        def run_client(thread: int, client: int) -> None:
            values = visit.load(client)
            for step in visit.stage.clients:
                visit.run_step(step, client, values)
            deliver(thread, client, values)

        self.for_each(clients, run_client)

    def for_each(self, items: Iterable[Item], work: Callable[[int, Item], None]) -> None:
        """Calls `work(thread, item)` for every item. The first error stops the rest."""
        waiting = iter(items)
        lock, stop = threading.Lock(), threading.Event()

        def drain(thread: int) -> None:
            while not stop.is_set():
                with lock:
                    taken = list(itertools.islice(waiting, 1))
                if not taken:
                    return
                work(thread, *taken)

        futures = [self._pool.submit(drain, thread) for thread in range(self.count)]
        try:
            concurrent.futures.wait(futures, return_when=concurrent.futures.FIRST_EXCEPTION)
        finally:
            stop.set()
            concurrent.futures.wait(futures)
        for future in futures:
            future.result()
