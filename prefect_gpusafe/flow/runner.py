"""The task runner: GPU tasks run their controllers in threads of the flow process, and ordinary tasks go to Ray."""

import concurrent.futures
import contextlib
import contextvars
import functools
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, Self, cast
from uuid import uuid4

import ray  # noqa: F401  # prefect-ray imports it lazily, which would hide the cause of a failure.
from prefect import Task
from prefect.client.schemas.objects import State
from prefect.context import FlowRunContext
from prefect.futures import PrefectFuture, resolve_futures_to_results
from prefect.settings import get_current_settings
from prefect.states import Cancelled
from prefect.task_runners import TaskRunner
from prefect_ray.task_runners import RayTaskRunner

from ..checkpoints.storage import is_local
from ..cluster.connection import LINK, connect
from ..common.host import process_scratch
from ..common.timeouts import TIMEOUTS
from ..controller.rehearsal import Rehearsal
from ..controller.requests import Cancellation, SaveRequests
from ..controller.waiter import SLICE_SECONDS, Waiter
from ..errors import GPUSafeError
from . import futures, ordinary
from .call import Call
from .earlier_runs import crash_abandoned_task_runs
from .engine import STOPPED_EARLY, Engine
from .futures import Handle
from .reruns import allow_rerun_after_few_crashes
from .run import Run, RunnerConfig, cancelling, rehearse
from .settings import Settings, Storage, choose_storage, given_storage, is_block, resolve_storage, slug_of, unless_blank

THREADS = 64
_FLOW_ENDED = "Its flow run ended before it began."


class GPUSafeTaskRunner(RayTaskRunner[Any]):
    """Runs GPU tasks as gangs of ranks, and other tasks as `RayTaskRunner` does, but with no GPU in sight.

    Args:
        address: The Ray cluster to join. Without one, a Ray is embedded for the length of the flow run.
        init_kwargs: Passed to `ray.init`.
        storage: Where checkpoints go: a folder, an fsspec URL, a Prefect storage block or its slug. The flow
            process and all nodes must reach it.

    Example:
        @flow(task_runner=GPUSafeTaskRunner("ray://head:10001", storage="s3-bucket/models"))
        def retrain():
            return train.submit(lr=0.1).result()
    """

    def __init__(
        self,
        address: str | None = None,
        init_kwargs: dict[str, Any] | None = None,
        *,
        storage: Storage | None = None,
    ) -> None:
        super().__init__(address, init_kwargs)
        # A block is read when a task needs it, since ranks too may import the line that makes this runner.
        storage = unless_blank(storage)
        self.storage = storage if not storage or is_block(storage) else resolve_storage(storage)

    def duplicate(self) -> Self:
        return type(self)(self.address, self.init_kwargs, storage=self.storage)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GPUSafeTaskRunner) and self.storage == other.storage and super().__eq__(other)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            TaskRunner.__enter__(self)
            stack.callback(TaskRunner.__exit__, self, None, None, None)
            # This comes before Ray starts, since the signal would end the process.
            stack.enter_context(_saving_on_sigusr1())
            connecting = connect(self.address, self.init_kwargs, lambda: Settings().address, self._flow_folders)
            self._connection = stack.enter_context(connecting)
            threads = get_current_settings().tasks.runner.thread_pool_max_workers or THREADS
            self._pool = concurrent.futures.ThreadPoolExecutor(threads, "gpusafe-task")
            stack.callback(self._pool.shutdown, wait=False, cancel_futures=True)
            self._cancellation = Cancellation()
            self._nested_turns = threading.Semaphore(os.cpu_count() or 1)
            self._faulty_places: set[str] = set()
            self._unfinished = futures.Unfinished()
            self._longest_grace = 0.0
            self._deadline = math.inf
            self._tidy_up = functools.cache(_take_over_flow_run)  # It runs once, when the flow run is known.
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        """Prefect has handled the flow's own exceptions by now, so any that arrives is an interruption."""
        with self._stack:
            try:
                if kind is None:
                    self._unfinished.wait(until=self._deadline)
            except BaseException as error:
                kind = type(error)
                raise
            finally:
                self._stop_tasks(kind)

    def _stop_tasks(self, cause: type[BaseException] | None) -> None:
        began = time.time()
        try:
            with cancelling(self._cancellation, cause):
                self._unfinished.cancel()
                longest = self._longest_grace + TIMEOUTS.checkpoint_whole
                seconds = min(longest, self._cancellation.end_by - time.monotonic())
                self._unfinished.wait(until=began + seconds, kind=futures.GPUFuture)
        finally:
            self._cancellation.request(0)
            self._unfinished.wait(until=max(began + TIMEOUTS.stop_tasks, time.time() + TIMEOUTS.close_when_stopped))
        if self._connection.embedded:
            ordinary.wait_for_workers(process_scratch())

    def submit(  # type: ignore[override]
        self,
        task: Task[Any, Any],
        parameters: dict[str, Any],
        wait_for: Iterable[PrefectFuture[Any]] | None = None,
        dependencies: dict[str, set[Any]] | None = None,
    ) -> PrefectFuture[Any]:
        if not self._started:
            raise RuntimeError("The task runner must be started before submitting work.")
        if (context := FlowRunContext.get()) and context.flow and context.flow.timeout_seconds and not context.detached:
            self._deadline = context.start_time.timestamp() + context.flow.timeout_seconds
        self._tidy_up()
        run_id, upstream = uuid4(), futures.within([parameters, wait_for])

        def to_ray() -> PrefectFuture[Any]:
            LINK.wait(
                Waiter(
                    self._cancellation.requested.is_set,
                    lambda reason: self.logger.info("Waiting for %s.", reason),
                    TIMEOUTS.start_ray,
                )
            )
            known, waited = futures.local_to_states([parameters, wait_for])
            future = ordinary.submit(self, task, run_id, known, waited, dependencies, self._connection)
            return self._unfinished.add(future)

        def run_engine(handle: Handle) -> State[Any]:
            engine = self._engine(task, parameters, wait_for, handle)
            engine.execute(run_id, dependencies)
            return engine.state

        def forward() -> State[Any]:
            future = to_ray()
            future.wait()
            return future.state

        def forward_in_turn() -> State[Any]:
            with self._nested_turns:
                return Cancelled(message=_FLOW_ENDED) if self._cancellation.requested.is_set() else forward()

        if isinstance(task.fn, Call):
            self._longest_grace = max(self._longest_grace, task.fn.options.grace_seconds)
            handle = Handle.for_call(task.fn)
            running = self._after(upstream, functools.partial(run_engine, handle), handle.finish.is_set)
            return self._unfinished.add(futures.GPUFuture(run_id, running, handle))
        if self._connection.in_ray_task:  # it asks for no CPU, so Ray would start any number at once
            return self._unfinished.add(futures.ThreadFuture(run_id, self._after(upstream, forward_in_turn)))
        if any(map(futures.is_local, upstream)):  # Ray cannot wait for a future of this process, so a thread does
            return self._unfinished.add(futures.ThreadFuture(run_id, self._after(upstream, forward)))
        return to_ray()

    def call(self, task: Task[Any, Any], parameters: dict[str, Any], wait_for: Any, return_state: bool) -> Any:
        """Runs a GPU task in the caller's thread."""
        self._tidy_up()
        engine = self._engine(task, parameters, wait_for, Handle.for_call(cast(Call, task.fn)))
        engine.execute()
        return engine.state if return_state else engine.result()

    def rehearse(self, call: Call, steps: int) -> Rehearsal:
        """Runs in the caller's thread."""
        arguments = call.arguments(resolve_futures_to_results(call.parameters))
        return rehearse(call, arguments, steps, self._config(), self._cancellation)

    def _flow_folders(self) -> list[str]:
        """Lists the folders that the flow writes to.

        A block that cannot be read gets its error when a task needs it.
        """
        folders = [str(get_current_settings().home)]
        with contextlib.suppress(GPUSafeError):
            folders += filter(is_local, [choose_storage(self.storage)])
        return folders

    def _config(self) -> RunnerConfig:
        given = given_storage(self.storage)
        storage = resolve_storage(given)
        name = slug_of(given) or storage
        return RunnerConfig(self._connection, storage, name, Settings().wait_for_nodes, self._faulty_places)

    def _engine(self, task: Task[Any, Any], parameters: dict[str, Any], wait_for: Any, handle: Handle) -> Engine:
        run = Run(task, self._config(), self._cancellation, handle)
        return Engine(
            task=task, parameters=parameters, wait_for=wait_for, run=run, cancellation=self._cancellation.requested
        )

    def _after(
        self,
        upstream: list[PrefectFuture[Any]],
        work: Callable[[], State[Any]],
        unwanted: Callable[[], bool] = lambda: False,
    ) -> concurrent.futures.Future[State[Any]]:
        """The pool takes work in the order of submission, so what a thread waits for is never behind it."""
        cancellation = self._cancellation.requested

        def when_ready() -> State[Any]:
            for future in upstream:
                while not (cancellation.is_set() or unwanted() or futures.finished(future, SLICE_SECONDS)):
                    pass
            if unwanted():
                return Cancelled(message=STOPPED_EARLY)
            return Cancelled(message=_FLOW_ENDED) if cancellation.is_set() else work()

        return self._pool.submit(contextvars.copy_context().run, when_ready)


def _take_over_flow_run() -> None:
    allow_rerun_after_few_crashes()
    crash_abandoned_task_runs()


@contextlib.contextmanager
def _saving_on_sigusr1() -> Iterator[None]:
    """Makes SIGUSR1 ask for a save. A handler that the user has set is still called."""
    if threading.current_thread() is not threading.main_thread():  # Only the main thread may set a handler.
        yield
        return
    theirs = signal.getsignal(signal.SIGUSR1)

    def request_save(number: int, frame: FrameType | None) -> None:
        SaveRequests.count += 1
        if callable(theirs):
            theirs(number, frame)

    signal.signal(signal.SIGUSR1, request_save)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGUSR1) is request_save:
            signal.signal(signal.SIGUSR1, theirs or signal.SIG_DFL)
