"""Tells the shipped automations whether a crash of this deployment's run is worth a rerun.

An automation cannot count. So the run counts its own crashes since it last stored a checkpoint of a later step, and
while they are few, it leaves an event that allows one rerun. An eviction is no crash, and uses none up.
"""

import contextvars
import functools
import itertools
import logging
import os
import threading
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

import httpx
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import State
from prefect.events import emit_event
from prefect.exceptions import ObjectNotFound

from ..checkpoints.format import RankSave
from ..checkpoints.markers import StoredCheckpoint
from ..controller.events import Launching
from ..protocol.messages import Event, Saved

MOST_CRASHES = 3
MOST_IN_ALL = 30  # A training that starts afresh in each rerun would seem to advance for ever.
ADVANCED_AT = "prefect-gpusafe.advanced-at"  # a label of the flow run

logger = logging.getLogger("prefect.gpusafe")


def crashes_since(states: Sequence[State[Any]], moment: datetime | None) -> int:
    """A worker reports each crash twice, so only those count that end a Running state."""
    ordered = sorted(states, key=lambda state: state.timestamp)
    return sum(
        before.is_running() and state.is_crashed() and not (moment and state.timestamp < moment)
        for before, state in itertools.pairwise(ordered)
    )


def allow_rerun_after_few_crashes(*, has_advanced: bool = False) -> None:
    if not (run_id := _deployed_run()):
        return
    try:
        with get_client(sync_client=True) as client:
            states, now = client.read_flow_run_states(run_id), datetime.now(UTC).isoformat()
            label = now if has_advanced else client.read_flow_run(run_id).labels.get(ADVANCED_AT)
            advanced_at = datetime.fromisoformat(str(label)) if label else None
            if crashes_since(states, advanced_at) < MOST_CRASHES and crashes_since(states, None) < MOST_IN_ALL:
                _allow_rerun(run_id)
            if has_advanced:
                client.update_flow_run_labels(run_id, {ADVANCED_AT: now})
    except ObjectNotFound:  # This flow talks to another server than the deployment's.
        pass
    except httpx.HTTPError as error:
        logger.warning("The flow run's crashes cannot be counted, so it may not be run again after one: %r", error)


class AdvanceSink:
    """Starts the count of crashes anew, at a task run's first checkpoint beyond the step that it was offered."""

    def __init__(self, kept: Callable[[], list[StoredCheckpoint]]) -> None:
        self._kept, self._is_watching, self._offered = kept, bool(_deployed_run()), -1

    def __call__(self, event: Event) -> None:
        if isinstance(event, Launching) and event.offered:
            self._offered = max(self._offered, event.offered.step)
        elif isinstance(event, Saved) and self._is_watching and self._has_advanced(event.marker.part):
            self._is_watching = False
            note = functools.partial(contextvars.copy_context().run, allow_rerun_after_few_crashes, has_advanced=True)
            threading.Thread(target=note, name="gpusafe-reruns", daemon=True).start()

    def _has_advanced(self, part: RankSave) -> bool:
        return part.step > self._offered and any(whole.uri == part.uri for whole in self._kept())


def _allow_rerun(run_id: UUID) -> None:
    tag = {"prefect.resource.id": "prefect.tag.gpusafe", "prefect.resource.role": "tag"}  # The trigger asks for it.
    emit_event("prefect-gpusafe.rerun.allowed", {"prefect.resource.id": f"prefect.flow-run.{run_id}"}, related=[tag])


def _deployed_run() -> UUID | None:
    """That is the outermost flow run of this process, also within a subflow."""
    return UUID(run_id) if (run_id := os.environ.get("PREFECT__FLOW_RUN_ID")) else None
