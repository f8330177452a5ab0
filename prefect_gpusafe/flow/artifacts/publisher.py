"""Keeps a task run's artifacts up to date from a thread, so that a slow or absent API holds up nothing."""

import contextvars
import hashlib
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Any, cast
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.context import TaskRunContext
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

from ...checkpoints.format import is_key_folder, slug
from ...checkpoints.markers import StoredCheckpoint
from ...common.timeouts import TIMEOUTS
from ...controller.usage.monitor import UsageMonitor
from ...protocol.messages import Event, Saved
from .markup import block
from .pages import ArtifactState, usage_page

UPDATE_SECONDS = 2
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
        self._give_up_at = float("inf")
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
        self._closing.set()
        self._is_urgent.set()
        self._thread.join(min(TIMEOUTS.announce_wait, self._give_up_at - time.monotonic()))
        if self._thread.is_alive():
            left = max(0, self._give_up_at - time.monotonic())
            self._logger.info("Waiting up to %.0f s for the Prefect API to take the last artifacts.", left)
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
                for kind, content in self._render().items():
                    self._publish(kind, content)
            except Exception as error:
                if not warned:
                    self._logger.warning("Artifacts cannot be written for now, and training goes on: %r", error)
                warned = True
                status = getattr(getattr(error, "response", None), "status_code", 503)
                if closing and status < 500 and status != 429:  # refused, and not merely away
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

    def _publish(self, kind: str, content: tuple[Any, str]) -> None:
        data, description = content
        if kind not in self._published:
            artifact = ArtifactCreate(
                key=self._keys.get(kind, f"{self._slug}-{kind}"),
                type="progress" if kind == "progress" else "markdown",
                data=data,
                description=description,
                task_run_id=self._run.id,
                flow_run_id=self._run.flow_run_id,
            )
            self._published[kind] = self._client.create_artifact(artifact).id, content
        elif (known := self._published[kind])[1] != content:
            self._client.update_artifact(known[0], ArtifactUpdate(data=data, description=description))
            self._published[kind] = known[0], content
