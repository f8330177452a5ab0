"""The two kinds of future in a flow: Ray's, and those of this process's threads.

A GPU task's future shares a `Handle` with its task run: the usage, the reported metrics, and the request to stop.
"""

import concurrent.futures
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar
from uuid import UUID

import ray
from prefect.client.schemas.objects import State
from prefect.futures import PrefectConcurrentFuture, PrefectFuture
from prefect.states import Crashed
from prefect.utilities.annotations import quote
from prefect.utilities.collections import StopVisiting, visit_collection
from prefect_ray.task_runners import PrefectRayFuture

from ..cluster.connection import LINK
from ..common.bounded import Series, first
from ..common.metrics import Value, values_of
from ..common.timeouts import polling
from ..controller import events
from ..controller.usage.monitor import Usage, UsageMonitor
from ..controller.waiter import SLICE_SECONDS
from ..errors import PlacementError
from ..protocol.messages import Event, Reports, Resumed
from .artifacts.pages import METRICS
from .call import Call

POINTS = 10_000  # This many values are kept for each name.

_LOST = "The connection to Ray was lost, and with it this task."
_DEATHS = (
    ray.exceptions.WorkerCrashedError,
    ray.exceptions.OutOfMemoryError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.LocalRayletDiedError,
)

R = TypeVar("R")
F = TypeVar("F", bound=PrefectFuture[Any])


@dataclass
class _Values:
    rank: int
    series: Series = field(default_factory=lambda: Series(POINTS, first, exact=POINTS // 2))
    count: int = 0


class MetricLog:
    """A sink. If several ranks report a metric, it keeps the values of the lowest."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._values: dict[str, _Values] = {}
        self._of_last_attempt: set[str] = set()  # the names that this attempt has not reported yet
        self._resumed: int | None = None

    def __call__(self, event: Event) -> None:
        with self._lock:
            match event:
                case events.Launching():
                    self._of_last_attempt, self._resumed = set(self._values), None
                case Resumed(_, step):
                    self._resumed = step
                case Reports(rank, items):
                    for at, _, metrics in items:
                        for name, value in values_of(metrics).items():
                            self._add(rank, name, at, value)

    def read(self) -> dict[str, list[tuple[int, Value]]]:
        with self._lock:
            return {name: values.series.points() for name, values in self._values.items()}

    def _add(self, rank: int, name: str, step: int | None, value: Value) -> None:
        values = self._values.get(name)
        if rank < values.rank if values else len(self._values) < METRICS:
            values = self._values[name] = _Values(rank)
        if not values or values.rank != rank:
            return
        if name in self._of_last_attempt and step is not None:
            self._of_last_attempt.remove(name)
            self._forget_from(step, values.series)
        values.count += 1
        values.series.add(values.count if step is None else step, value)

    def _forget_from(self, step: int, series: Series) -> None:
        """A retry does these steps again. Where the steps start anew, the earlier values belong to another fit."""
        if series.last and self._resumed is not None and step < series.last.x <= self._resumed:
            return
        later = math.inf
        while series.last and step <= series.last.x <= later:
            later = series.pop().x


@dataclass
class Handle:
    usage: UsageMonitor
    metrics: MetricLog = field(default_factory=MetricLog)
    finish: threading.Event = field(default_factory=threading.Event)

    @classmethod
    def for_call(cls, call: Call) -> Self:
        return cls(UsageMonitor(resumes_by_itself=call.target.has_folder))


class ThreadFuture(PrefectConcurrentFuture[R]):
    """Waits in short slices, since a flow's timeout cannot always interrupt a thread that is blocked."""

    def wait(self, timeout: float | None = None) -> None:
        while timeout is None and not finished(self, SLICE_SECONDS):
            pass
        super().wait(timeout)

    def result(self, timeout: float | None = None, raise_on_failure: bool = True) -> R:
        if timeout is None:
            self.wait()
        return super().result(timeout, raise_on_failure)


class GPUFuture(ThreadFuture[R]):
    """What a GPU task's `submit` gives: a Prefect future that can also watch and stop the training.

    Example:
        future = train.submit(lr=0.1)
        future.wait(60)
        if future.metrics()["loss"][-1][1] > 2:
            future.stop()
    """

    def __init__(self, task_run_id: UUID, wrapped: concurrent.futures.Future[Any], handle: Handle) -> None:
        super().__init__(task_run_id, wrapped)
        self._handle = handle

    def stop(self) -> None:
        """Asks the ranks to save and stop at their next step, and their result is a success. It does not wait.

        A task whose ranks have not been launched yet gives up its place, and ends as Cancelled.
        """
        self._handle.finish.set()

    def metrics(self) -> dict[str, list[tuple[int, Any]]]:
        """Returns what the ranks have reported so far: for each name, a list of (step, value). It does not wait."""
        return self._handle.metrics.read()

    def usage(self) -> Usage:
        """Returns where the GPU time has gone so far. It does not wait."""
        return self._handle.usage.usage()


class RayFuture(PrefectRayFuture[Any]):
    """An ordinary task's. It has crashed if its worker dies, or if the connection breaks before it is fetched."""

    def __init__(self, task_run_id: UUID, wrapped: Any, lasted: Any, on_crash: Callable[[State[Any]], None]) -> None:
        """Fetching `lasted` raises if the worker has died."""
        super().__init__(task_run_id, wrapped)
        self._generation, self._lasted, self._on_crash = LINK.generation, lasted, on_crash
        self._unchecked = threading.Lock()  # taken once, and for good

    def __reduce__(self) -> tuple[Any, ...]:
        return PrefectRayFuture, (self.task_run_id, self.wrapped_future)

    @property
    def lost(self) -> bool:
        return not LINK.holds(self._generation)

    def has_ended(self, seconds: float) -> bool:
        if self._final_state:
            return True
        try:
            if not (self.lost or ray.wait([self._lasted], timeout=seconds, fetch_local=False)[0]):
                return False
            if not self.lost and self._unchecked.acquire(blocking=False):
                ray.get(self._lasted)
        except _DEATHS as error:
            self._final_state = Crashed(message=f"Its Ray worker died. {error}", data=error)
            self._on_crash(self._final_state)
        except Exception as error:
            if not (self.lost or isinstance(error, ray.exceptions.RayError)):
                raise
        return True

    def wait(self, timeout: float | None = None) -> None:
        seconds = math.inf if timeout is None else timeout
        if not any(self.has_ended(min(SLICE_SECONDS, left)) for left in polling(seconds)):
            return
        if not (self._final_state or self.lost):
            super().wait()
        if not self._final_state and self.lost:
            self._final_state = Crashed(message=_LOST, data=PlacementError(_LOST))

    def result(self, timeout: float | None = None, raise_on_failure: bool = True) -> Any:
        self.wait(timeout)
        return super().result(None if timeout is None else 0, raise_on_failure)


def is_local(future: object) -> bool:
    """Returns whether only this process can wait for the future, and Ray cannot."""
    if isinstance(future, RayFuture):
        return future.lost
    return isinstance(future, PrefectFuture) and not isinstance(future, PrefectRayFuture)


def within(value: object) -> list[PrefectFuture[Any]]:
    found = []

    def visit(item: object) -> None:
        if isinstance(item, quote) and not isinstance(item.unwrap(), PrefectFuture):
            raise StopVisiting
        if isinstance(item, PrefectFuture):
            found.append(item)

    visit_collection(value, visit)
    return found


def local_to_states(value: object) -> Any:
    """A State keeps the edge in the run graph, and unlike a thread's future it can be pickled."""

    def visit(item: Any) -> Any:
        if isinstance(item, quote) and not isinstance(item.unwrap(), PrefectFuture):
            raise StopVisiting
        if is_local(item):
            item.wait()
            return item.state
        return item

    return visit_collection(value, visit, return_data=True)


def finished(future: PrefectFuture[Any], seconds: float) -> bool:
    """Waits without fetching the result, which may be large."""
    wrapped = getattr(future, "wrapped_future", None)
    if isinstance(future, RayFuture):
        return future.has_ended(seconds)
    if isinstance(future, PrefectRayFuture):
        return bool(ray.wait([wrapped], timeout=seconds, fetch_local=False)[0])
    if isinstance(wrapped, concurrent.futures.Future):
        return bool(concurrent.futures.wait([wrapped], seconds).done)
    future.wait(seconds)
    return future.state.is_final()


class Unfinished:
    """The futures that a runner must see to their end. It forgets finished ones, to let their results go."""

    def __init__(self) -> None:
        self._futures: dict[int, PrefectFuture[Any]] = {}  # by id, in the order of adding
        self._lock = threading.Lock()
        self._sweep_at = 16

    def add(self, future: F) -> F:
        with self._lock:
            if len(self._futures) >= self._sweep_at:
                self._futures = {key: other for key, other in self._futures.items() if not finished(other, 0)}
                self._sweep_at = 16 + 2 * len(self._futures)
            self._futures[id(future)] = future
        return future

    def wait(self, until: float, kind: type[PrefectFuture[Any]] = PrefectFuture) -> None:
        while time.time() < until:
            with self._lock:
                last = next((future for future in reversed(self._futures.values()) if isinstance(future, kind)), None)
            if last is None:
                return
            if finished(last, SLICE_SECONDS):
                with self._lock:
                    self._futures.pop(id(last), None)

    def cancel(self) -> None:
        for future in list(self._futures.values()):
            if isinstance(future, RayFuture) and not future.lost:
                ray.cancel(future.wrapped_future)
