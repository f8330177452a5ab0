"""Keeps a task run's artifacts up to date from a thread, so that a slow or absent API holds up nothing."""

import contextvars
import hashlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any, cast
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.context import TaskRunContext
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

from ...checkpoints.format import is_key_folder, slug
from ...checkpoints.markers import StoredCheckpoint
from ...common.timeouts import TIMEOUTS
from ...controller.usage.monitor import UsageMonitor
from ...protocol.messages import Event, Saved
from .budget import current_budget
from .markup import block
from .pages import ArtifactState, usage_page

UPDATE_SECONDS = 2
TURN_SECONDS = 0.2
SLOWEST_SECONDS = 15  # a long run needs fewer updates, and the API may share its machine


def key_artifact(folder: str) -> str:
    """Returns the key of the artifacts which say that a checkpoint_key's folder has had checkpoints."""
    return f"gpusafe-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]}-key"


class ArtifactSink:
    def __init__(
        self,
        name: str,
        kept: Callable[[], list[StoredCheckpoint]],
        usage: UsageMonitor,
        logger: logging.LoggerAdapter[logging.Logger],
    ) -> None:
        context = TaskRunContext.get()
        assert context
        self._run, self._client = context.task_run, cast(SyncPrefectClient, context.client)
        self._slug, self._kept, self._usage, self._logger = slug(name), kept, usage, logger
        self._state = ArtifactState()
        self._lock = threading.Lock()
        self._keys: dict[str, str] = {}  # of the artifacts that are not named after the task
        self._published: dict[str, tuple[UUID, Any]] = {}
        self._closing, self._is_urgent = threading.Event(), threading.Event()
        self._give_up_at = self._queue_until = math.inf
        self._budget = current_budget()
        self._sent_at: dict[str, float] = {}
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=(self._serve,), name="gpusafe-artifacts", daemon=True
        )
        self._thread.start()

    def __call__(self, event: Event) -> None:
        with self._lock:
            self._state.record(event)
        if isinstance(event, Saved) and "checkpoints" not in self._published:  # A retry in a new process looks for it.
            self._is_urgent.set()

    def close(self, seconds: float | None) -> None:
        """Waits for a last update, which is tried again for a while if the API is down."""
        self._give_up_at = time.monotonic() + (seconds or TIMEOUTS.artifacts_catch_up)
        self._queue_until = time.monotonic() + (seconds or TIMEOUTS.artifacts_queue)
        self._closing.set()
        self._is_urgent.set()
        self._thread.join(min(TIMEOUTS.announce_wait, self._give_up_at - time.monotonic()))
        if self._thread.is_alive():
            self._logger.info("Waiting for the Prefect API to take the last artifacts.")
        while self._thread.is_alive() and (left := self._give_up_at - time.monotonic()) > 0:
            self._thread.join(left)
        if self._thread.is_alive():
            self._logger.warning("The Prefect API does not answer, so the artifacts may lack their last update.")

    def _serve(self) -> None:
        # The client's own retries back off for a minute, and would sleep through the last chance to publish.
        with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}):
            self._publish_until_closed()

    def _publish_until_closed(self) -> None:
        warned, began = False, time.monotonic()
        while time.monotonic() < self._give_up_at:
            if not self._closing.is_set():
                self._is_urgent.wait(min(SLOWEST_SECONDS, UPDATE_SECONDS + (time.monotonic() - began) / 4))
            self._is_urgent.clear()
            closing = self._closing.is_set()
            try:
                pages = self._render()
                for kind in sorted(pages, key=lambda kind: self._sent_at.get(kind, 0)):
                    self._publish(kind, pages[kind], is_last=closing)
            except Exception as error:
                status = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else 503
                if isinstance(error, httpx.HTTPStatusError) and status == 429:
                    self._budget.pause_after(error.response)
                    continue
                if not warned:
                    self._logger.warning("Artifacts cannot be written for now, and training goes on: %r", error)
                warned = True
                if closing and status < 500:  # refused, and not merely away
                    return
                time.sleep(UPDATE_SECONDS)
            else:
                if closing:
                    return

    def _render(self) -> dict[str, tuple[Any, str]]:
        kept = self._kept()
        with self._lock:
            pages = self._state.render(kept)
        if kept and is_key_folder(folder := kept[0].uri.rpartition("/")[0]):
            self._keys["key"] = key_artifact(folder)
            pages["key"] = block(folder), "This checkpoint_key has checkpoints, so later runs expect to find them"
        usage = usage_page(self._usage)
        return pages | {"usage": (usage, "How it went, what it cost, and what slowed it")} if usage else pages

    def _has_turn(self, *, is_routine: bool) -> bool:
        """A routine update that the budget refuses is left out. Any other waits, which does not use up its time."""
        while not (has_turn := self._budget.take(now := time.monotonic(), is_routine=is_routine)):
            if is_routine or now > self._give_up_at:
                break
            if self._closing.is_set():
                self._give_up_at = min(now + TIMEOUTS.artifacts_catch_up, self._queue_until)
            time.sleep(TURN_SECONDS)
        return has_turn

    def _publish(self, kind: str, content: tuple[Any, str], *, is_last: bool) -> None:
        (data, description), known = content, self._published.get(kind)
        is_evidence = not known and kind in ("checkpoints", "key")  # A later run looks for these.
        if (known and known[1] == content) or not self._has_turn(is_routine=not (is_last or is_evidence)):
            return
        self._sent_at[kind] = time.monotonic()
        if not known:
            artifact = ArtifactCreate(
                key=self._keys.get(kind, f"{self._slug}-{kind}"),
                type="progress" if kind == "progress" else "markdown",
                data=data,
                description=description,
                task_run_id=self._run.id,
                flow_run_id=self._run.flow_run_id,
            )
            self._published[kind] = self._client.create_artifact(artifact).id, content
        else:
            self._client.update_artifact(known[0], ArtifactUpdate(data=data, description=description))
            self._published[kind] = known[0], content
