"""Turns a task run's events into Prefect events, on which automations can act. docs/monitoring.md lists them."""

import time
from dataclasses import asdict
from typing import Any

from prefect.context import TaskRunContext
from prefect.events import emit_event

from ..common.bounded import Bucket
from ..controller import events
from ..controller.usage.monitor import Usage
from ..protocol.messages import Event, NotFinite, ResumeDiffers

BURST, PER_SECOND = 10, 1 / 60  # Each kind of event has these limits.
TEXT_CHARACTERS = 500


class EventSink:
    """Prefect sends the events from a thread of its own."""

    def __init__(self, name: str) -> None:
        context = TaskRunContext.get()
        assert context
        run = context.task_run
        self._resource = {"prefect.resource.id": f"prefect-gpusafe.gang.{run.id}", "prefect.resource.name": name[:200]}
        self._related = [
            {"prefect.resource.id": f"prefect.{role}.{id_}", "prefect.resource.role": role}
            for role, id_ in (("task-run", run.id), ("flow-run", run.flow_run_id))
            if id_
        ]
        self._buckets: dict[str, Bucket] = {}
        self._attempt = self._not_finite_in = self._differs_in = 0

    def __call__(self, event: Event) -> None:
        match event:
            case events.AttemptStarted(number):
                self._attempt = number
            case events.AttemptEnded("failed" | "preempted" as result, cause):
                self._emit(f"attempt.{result}", rank=event.rank, cause=cause)
                if event.stalled:
                    self._emit("attempt.stalled", rank=event.rank, cause=cause)
            case events.Moving(reason):
                self._emit("gang.moved", reason=reason)
            case events.Resized(before, after):
                self._emit("gang.resized", before=before, after=after)
            case events.GpuPassedOver(node, gpu, fault):
                self._emit("gpu.passed-over", node=node, gpu=gpu, reason=fault)
            case events.SlowRank(rank, percent, cause):
                self._emit("rank.slow", rank=rank, percent=percent, cause=cause)
            case events.ResumeAgrees(step):
                self._emit("resume.agrees", step=step)
            case ResumeDiffers(rank, step, parts, verdict="wrong") if self._differs_in != self._attempt:
                self._differs_in = self._attempt
                self._emit("resume.differs", step=step, rank=rank, parts=list(parts))
            case NotFinite(step=step, tensor=tensor) if self._not_finite_in != self._attempt:
                self._not_finite_in = self._attempt  # Every rank says it.
                self._emit("weights.not-finite", step=step, tensor=tensor)
            case events.CheckpointPassedOver(uri, reason):
                self._emit("checkpoint.damaged", checkpoint=uri.rpartition("/")[2], reason=reason)

    def finish(self, usage: Usage, summary: str) -> None:
        utilization = {str(rank): round(percent, 1) for rank, percent in usage.utilization.items()}
        self._emit("usage", **asdict(usage) | {"utilization": utilization}, summary=summary)

    def _emit(self, kind: str, **fields: Any) -> None:
        if self._buckets.setdefault(kind, Bucket(BURST, PER_SECOND)).take(1, time.monotonic()):
            payload = {name: _first_line(value) if isinstance(value, str) else value for name, value in fields.items()}
            payload["attempt"] = self._attempt
            emit_event(f"prefect-gpusafe.{kind}", self._resource, related=self._related, payload=payload)


def _first_line(text: str) -> str:
    return text.partition("\n")[0][:TEXT_CHARACTERS]
