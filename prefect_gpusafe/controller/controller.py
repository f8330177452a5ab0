"""Moves a task run through its states, asks the policy after each attempt, and tells the sinks."""

import contextlib
import functools
import math
import time
from collections.abc import Sequence
from dataclasses import replace

from ..checkpoints.manager import CheckpointManager
from ..messages import Event, Notice
from ..timeouts import TIMEOUTS
from . import events, states
from .events import Sink
from .gang import Gang
from .launch import Training
from .monitor import MonitorSettings
from .outcome import Outcome
from .policy import Decision, Finish, GiveUp, History, Policy, Restart, Retry
from .protocol import Cluster
from .relay import RequestRelay
from .requests import Requests
from .resources import ResourceRequest
from .sinks import CheckpointSink
from .waiter import Stopped, Waiter


class Controller:
    def __init__(
        self,
        training: Training,
        cluster: Cluster,
        checkpoints: CheckpointManager,
        sinks: Sequence[Sink],
        requests: Requests,
    ) -> None:
        self._training, self._cluster, self._checkpoints = training, cluster, checkpoints
        self._sinks: list[Sink] = [CheckpointSink(checkpoints), *sinks]
        self._policy = Policy(training.options.max_preemptions, TIMEOUTS)
        self._history = History()
        self._attempts = 0
        self._first_launch: float | None = None
        self._requests, options = requests, training.options
        save_seconds = options.save_every_seconds if options.integration else None  # a loop keeps its own time
        self._relay = RequestRelay(requests, options.time_budget_seconds, save_seconds, self._emit)
        self.state: states.State = states.Idle()

    def run(self) -> bytes:
        """Returns rank 0's pickled result. After an error, calling it again is a retry.

        Raises Stopped after a stop was requested, once the ranks have had their grace.
        """
        waiter = Waiter(self._requests.stopped, lambda reason: self._emit(events.Waiting(reason)))
        while True:
            outcome = self._attempt(waiter)
            decision = self._decide(outcome)
            match decision.action:
                case Finish():
                    return outcome.result
                case Restart():
                    limit = self._policy.max_preemptions
                    counted = not (outcome.preemption and outcome.preemption.to_save)
                    self._emit(events.Restarting(decision.cause, self._history.preemptions if counted else None, limit))
                case Retry(error) | GiveUp(error):
                    raise error

    def before_retry_delay(self, seconds: float) -> None:
        if not self._policy.holds_reservation_over(seconds):
            self.release()

    def release(self) -> None:
        state, self.state = self.state, states.Idle()
        if isinstance(state, states.Reserved):
            with contextlib.closing(state.gang):
                self._finish_storing(state.gang)

    def _finish_storing(self, gang: Gang) -> None:
        waiter = self._last_waiter(time.monotonic() + TIMEOUTS.checkpoint_whole)
        waiter.reason = "the last snapshot to reach the storage"
        try:
            problem: object = gang.finish_storing(waiter)
        except Stopped:
            problem = "the time ran out"
        if problem:
            self._emit(Notice(0, f"The last snapshot did not reach the storage: {problem}"))

    def _last_waiter(self, deadline: float = math.inf) -> Waiter:
        """For work that goes on after a stop was requested, as long as there is time."""
        return Waiter(
            lambda: self._requests.seconds_left() <= 0 or time.monotonic() > deadline,
            lambda reason: self._emit(events.Waiting(reason)),
        )

    def _attempt(self, waiter: Waiter) -> Outcome:
        self._attempts += 1
        self._emit(events.AttemptStarted(self._attempts))
        try:
            while not isinstance(self.state, states.Running):
                self.state = self._next_state(self.state, waiter)
            outcome = self._run_ranks(self.state.gang, waiter)
            self.state = states.Holding(self.state.gang)
            waiter.check()
            return outcome
        except Exception as error:
            self.release()  # its nodes were left in the middle of something
            return Outcome(error)
        except BaseException as error:
            self.release()
            cause = "The task was cancelled or timed out." if isinstance(error, Stopped) else repr(error)
            self._emit(events.AttemptEnded("stopped", cause))
            raise

    def _next_state(self, state: states.State, waiter: Waiter) -> states.State:
        """Does the work of a state on the way to Running."""
        match state:
            case states.Placing():
                limited = waiter.limited_to(self._training.options.placement_timeout_seconds)
                reservation = self._cluster.reserve(self._request, self._history.avoid, limited, self._emit)
                return states.SettingUp(Gang(reservation, self._emit))
            case states.SettingUp(gang):
                launch = self._training.launch(self._request, self._checkpoints)
                gang.set_up(launch, self._training.pack_arguments, waiter)
                self._emit(events.Placed(gang.placed()))
                return states.Running(gang)
            case states.Holding(gang):
                return states.CheckingHealth(gang)
            case states.CheckingHealth(gang):
                if gang.healthy(self._request.share, waiter):
                    return states.Running(gang)
                self._emit(events.Moving())
                self.release()
        return states.Placing()

    def _run_ranks(self, gang: Gang, waiter: Waiter) -> Outcome:
        options, target = self._training.options, self._training.target
        checkpoints = self._checkpoints.begin_attempt(lambda stored: gang.verify(stored, waiter), gang.snapshot)
        waiter.check()
        self._first_launch = self._first_launch or time.time()
        failures = self._attempts - 1
        attempt = replace(
            self._training.attempt(self._attempts, self._request, checkpoints),
            first_launch=self._first_launch,
            seconds_between_failures=(time.time() - self._first_launch) / failures if failures else math.inf,
            finishing=self._relay.begin_attempt(time.monotonic()),
            more_arguments=self._training.more_arguments(self._checkpoints.folder),
        )
        self._emit(events.Launching(attempt.number, checkpoints.resume))
        settings = MonitorSettings(
            options.stall_timeout_seconds, options.grace_seconds, target.output_is_progress, TIMEOUTS
        )
        outcome = gang.run(attempt, settings, self._relay, self._last_waiter())
        if gang.snapshot and not outcome.succeeded and self._checkpoints.lacks(gang.snapshot):
            gang.keep_snapshot(gang.snapshot)
        if outcome.succeeded and target.has_result:
            return replace(outcome, result=gang.fetch_result(waiter))
        return outcome

    def _decide(self, outcome: Outcome) -> Decision:
        other_hosts = bool(outcome.suspects) and len(self._cluster.hosts()) > 1
        decision = self._policy.decide(outcome, self._history, other_hosts=other_hosts)
        self._history = decision.history
        self._emit(events.AttemptEnded(decision.result, decision.cause, outcome.stacks))
        if decision.move:
            self.release()
        return decision

    @functools.cached_property
    def _request(self) -> ResourceRequest:
        gpus = self._training.options.gpus_per_worker
        if gpus == "auto":
            gpus = float(any(host.gpus for host in self._cluster.hosts()))
            self._emit(events.DeviceKindChosen(on_gpu=bool(gpus)))
        return self._training.request(gpus)

    def _emit(self, event: Event) -> None:
        for sink in self._sinks:
            sink(event)
