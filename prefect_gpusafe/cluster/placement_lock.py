"""Lets gangs reserve one at a time and in order, so that small ones cannot starve a large one.

Between processes, the locks are named placement groups: Ray frees them if their holder dies.
"""

import contextlib
import random
import threading
from collections import defaultdict, deque
from collections.abc import Iterator

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from ..controller.resources import ResourceRequest
from ..controller.waiter import SLICE_SECONDS, Waiter

_changed = threading.Condition()
_queues: defaultdict[str, deque[object]] = defaultdict(deque)


@contextlib.contextmanager
def placement_lock(request: ResourceRequest, waiter: Waiter) -> Iterator[None]:
    """Only gangs that ask for the same kinds of resource queue behind each other."""
    kinds = ",".join(["GPU" if request.gpus else "CPU", request.accelerator_type or "", *sorted(request.resources)])
    with _first_in_process(kinds, waiter), contextlib.ExitStack() as held:
        # Whoever waits holds the first lock, so a process with many gangs cannot take the lock again and again.
        with _lock(f"gpusafe-next-{kinds}", waiter):
            held.enter_context(_lock(f"gpusafe-turn-{kinds}", waiter))
        yield


@contextlib.contextmanager
def _first_in_process(kinds: str, waiter: Waiter) -> Iterator[None]:
    ticket = object()
    with _changed:
        _queues[kinds].append(ticket)
    try:
        while True:
            with _changed:
                if _changed.wait_for(lambda: _queues[kinds][0] is ticket, SLICE_SECONDS):
                    break
            waiter.check()
        yield
    finally:
        with _changed:
            _queues[kinds].remove(ticket)
            _changed.notify_all()


@contextlib.contextmanager
def _lock(name: str, waiter: Waiter) -> Iterator[None]:
    while True:
        try:
            group = placement_group([{"memory": 1}], name=name)
            break
        except ray.exceptions.RayError as error:
            if "already exists" not in str(error):
                raise
        waiter.sleep(random.SystemRandom().uniform(0.05, 0.25))
    try:
        yield
    finally:
        remove_placement_group(group)
