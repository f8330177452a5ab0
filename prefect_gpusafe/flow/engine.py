"""Prefect's task engine, run in the flow process with a gang as the task's body.

This is the one place that leans on the engine's methods, which Prefect does not promise. The hooks that it
does promise cannot interrupt a retry delay, or leave a cancelled run in a true state.
"""

import contextlib
import hashlib
import logging
import threading
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, cast
from uuid import UUID, uuid4

from prefect.client.schemas.objects import State
from prefect.states import Cancelled
from prefect.task_engine import SyncTaskRunEngine

from ..controller.policy import may_retry
from ..controller.waiter import SLICE_SECONDS, Stopped
from . import call
from .run import Run

STOPPED_EARLY = "stop() was called before its ranks were launched."


@dataclass
class Engine(SyncTaskRunEngine[..., Any]):
    run: Run = field(kw_only=True)
    cancellation: threading.Event = field(kw_only=True)

    def execute(self, task_run_id: UUID | None = None, dependencies: Any = None) -> None:
        """Runs the task as Prefect's run_task_sync does. A run that is stopped ends as Cancelled."""
        token = call.train.set(self.run.train)
        try:
            with self.start(task_run_id=task_run_id, dependencies=dependencies), contextlib.closing(self.run):
                while self.is_running():
                    self.wait_until_ready()
                    with self.asset_context(), self.run_context(), self.transaction_context() as transaction:
                        self.call_task_fn(transaction)
        except Stopped:
            pass
        finally:
            call.train.reset(token)

    def can_retry(self, exc_or_state: Any) -> bool:
        return self.run.may_retry and may_retry(exc_or_state) and super().can_retry(exc_or_state)

    def compute_transaction_key(self) -> str | None:
        """Under any cache policy, the result of one checkpoint_key is no answer to a call with another."""
        key, of_training = super().compute_transaction_key(), cast(call.Call, self.task.fn).options.checkpoint_key
        if not (key and of_training and self.task.cache_policy):
            return key
        return f"{key}-{hashlib.sha256(of_training.strip().encode()).hexdigest()[:16]}"

    def set_state(self, state: State[Any], force: bool = False) -> State[Any]:
        if state.is_completed() and self.run.has_reused:
            state.name = "Cached"
        return super().set_state(state, force)

    def handle_success(self, result: Any, transaction: Any) -> Any:
        """A result that a stop has cut short is persisted under a key of its own, so that no later call finds it."""
        cache_key = transaction.key
        if cache_key and self.run.was_cut_short:
            transaction.key = uuid4().hex
        try:
            return super().handle_success(result, transaction)
        finally:
            transaction.key = cache_key  # Its lock, if it has one, is released under this key.

    def handle_retry(self, exc_or_state: Any) -> bool:
        if not (again := super().handle_retry(exc_or_state)):
            self.run.close()  # The final state must find the GPUs free and the artifacts written.
        return again

    def wait_until_ready(self) -> None:
        if due := self.state.state_details.scheduled_time:
            self.run.before_retry_delay((due - datetime.now(UTC)).total_seconds())
            while (left := (due - datetime.now(UTC)).total_seconds()) > 0 and not self.run.must_finish():
                if self.cancellation.wait(min(left, SLICE_SECONDS)):
                    break
            self.state.state_details.scheduled_time = min(due, datetime.now(UTC))  # type: ignore[assignment]
        if self.cancellation.is_set():
            raise Stopped
        super().wait_until_ready()

    def handle_crash(self, exc: BaseException) -> None:
        if isinstance(exc, Stopped):
            message = (
                "Its flow run was cancelled, interrupted or timed out." if self.cancellation.is_set() else STOPPED_EARLY
            )
            self.set_state(Cancelled(message=message), force=True)
            self._raised = exc
        else:
            super().handle_crash(exc)


def _applies(record: logging.LogRecord) -> bool:
    """Prefect warns that a timeout cannot interrupt a task in a thread. It does interrupt a GPU task."""
    return not (call.train.get(None) and str(record.msg).startswith("Timeout of %s seconds configured"))


logging.getLogger("prefect.task_runs").addFilter(_applies)
