"""Follows a task run for the person who looks into it, and passes their questions on to the ranks."""

import threading
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal

from ..common.timeouts import TIMEOUTS
from ..protocol import messages
from ..protocol.messages import Event, Profile, ShowStacks
from . import events
from .requests import Requests

Answer = dict[str, Any]  # It can be written as JSON. One that has a "problem" has nothing else.


@dataclass
class RankPlace:
    rank: int
    node: str
    gpus: list[str]  # as nvidia-smi numbers them
    pid: int | None = None  # It is None unless the rank is running.


@dataclass
class GangStatus:
    """What `prefect-gpusafe ps` shows. Times are Unix times."""

    task_run_id: str
    task: str
    flow: str | None = None
    flow_run: str | None = None
    flow_run_id: str | None = None
    state: Literal["waiting", "starting", "running", "between attempts", "ending"] = "waiting"
    waits_for: str | None = None
    attempt: int = 0
    step: int | None = None
    snapshot_at: float | None = None
    checkpoint_at: float | None = None
    ranks: list[RankPlace] = field(default_factory=list)


class Inspector:
    """A sink. Another thread reads the status, asks and takes the answers, under the lock."""

    def __init__(self, status: GangStatus, requests: Requests) -> None:
        self.status, self.lock, self._requests = status, threading.Lock(), requests
        self._answers: dict[str, Answer] = {}
        self._profiles: set[str] = set()  # the requests that have no answer yet
        self._stacks: dict[str, tuple[float, dict[int, dict[str, str]]]] = {}  # each one's deadline, and what has come
        self._markers: dict[str, set[int]] = {}  # the ranks that have saved, of each checkpoint that is not whole yet

    def __call__(self, event: Event) -> None:
        with self.lock:
            self._follow_attempt(event)
            self._follow_ranks(event)

    def ask(self, command: ShowStacks | Profile) -> None:
        status = self.status
        if not (running := self._running()):
            waiting = f", for {status.waits_for}" if status.waits_for else ""
            self._answers[command.request] = {"problem": f"No rank is running. The gang is {status.state}{waiting}."}
        elif isinstance(command, ShowStacks):
            self._stacks[command.request] = time.monotonic() + TIMEOUTS.gather_stacks, {}
            self._requests.commands.append(command)
        elif command.rank in running:
            self._profiles.add(command.request)
            self._requests.commands.append(command)
        else:
            problem = f"Rank {command.rank} is not running. The gang has the ranks 0 to {len(status.ranks) - 1}."
            self._answers[command.request] = {"problem": problem}

    def take_answers(self, requests: Collection[str], *, is_last: bool = False) -> dict[str, Answer]:
        """Returns the answers that these requests have so far. With `is_last`, each request gets one."""
        for request, (deadline, by_rank) in list(self._stacks.items()):
            if is_last or self._running() <= by_rank.keys() or time.monotonic() > deadline:
                stacks = [{"rank": place.rank, "threads": by_rank.get(place.rank)} for place in self.status.ranks]
                self._answers[request] = {"stacks": stacks}
                del self._stacks[request]
        if is_last:
            self._give_up_profiles()
        return {request: self._answers.pop(request) for request in requests if request in self._answers}

    def _running(self) -> set[int]:
        return {place.rank for place in self.status.ranks if place.pid}

    def _give_up_profiles(self) -> None:
        problem = "The attempt ended before the profile was done."
        self._answers |= {request: {"problem": problem} for request in self._profiles}
        self._profiles.clear()

    def _follow_attempt(self, event: Event) -> None:
        status = self.status
        match event:
            case events.Waiting(reason):
                status.waits_for = reason
            case events.AttemptStarted(number):
                status.attempt, status.state, status.waits_for = number, "starting" if status.ranks else "waiting", None
            case events.Reserved():
                status.state, status.waits_for = "starting", None
            case events.Placed(ranks):
                status.ranks = [
                    RankPlace(
                        placed.info.rank, placed.node, [placed.node_gpus[ordinal].id for ordinal, _ in placed.info.gpus]
                    )
                    for placed in ranks
                ]
            case events.Launching(_, offered):
                status.state, status.waits_for, status.step = "running", None, offered.step if offered else None
            case events.AttemptEnded(result):
                status.state = "ending" if result in ("succeeded", "stopped") else "between attempts"
                status.waits_for, self._markers = None, {}
                for place in status.ranks:
                    place.pid = None
                self._give_up_profiles()
            case events.Released():
                status.ranks, status.snapshot_at = [], None
                status.state = "waiting" if status.state == "starting" else status.state

    def _follow_ranks(self, event: Event) -> None:
        status = self.status
        match event:
            case messages.Spawned(rank, pid):
                status.ranks[rank].pid = pid
            case messages.Exited(rank) if status.ranks:
                status.ranks[rank].pid = None
            case messages.Heartbeat(0, step=step, snapshot_age=age):
                status.step = status.step if step is None else step
                status.snapshot_at = status.snapshot_at if age is None else time.time() - age
            case messages.Reports(0, items):
                status.step = next((step for step, _, _ in reversed(items) if step is not None), status.step)
            case messages.Saved(marker):
                (savers := self._markers.setdefault(marker.part.uri, set())).add(marker.part.rank)
                if len(savers) == marker.part.writers:
                    status.checkpoint_at = time.time()
                    del self._markers[marker.part.uri]
            case messages.StacksShown(rank, request, threads) if request in self._stacks:
                self._stacks[request][1].setdefault(rank, threads)
            case messages.Profiled(rank, request, uri, steps, problem) if request in self._profiles:
                self._profiles.remove(request)
                self._answers[request] = (
                    {"problem": problem} if problem else {"rank": rank, "steps": steps, "trace": uri}
                )
