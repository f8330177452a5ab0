"""Moves a task run through its states, asks the policy after each attempt, and tells the sinks."""

import contextlib
import functools
import math
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..checkpoints import Checkpoint
from ..checkpoints.manager import CheckpointManager
from ..checkpoints.resume_plan import Offer
from ..common.timeouts import TIMEOUTS
from ..errors import DeviceError, PlacementError, RankError
from ..protocol.assignment import Attempt
from ..protocol.messages import Event, NotFinite, Notice, Reused
from . import events, states
from .events import Sink
from .gang import Gang
from .last_loss import LastLoss
from .monitor import MonitorSettings, Outcome
from .policy import Decision, Finish, GiveUp, History, Policy, Restart, Retry, may_finish_after
from .redone import RedoneSteps
from .reducer import Reducer
from .requests import Growth, RequestRelay, Requests
from .resources import ResourceRequest
from .sinks import CheckpointSink
from .training import Training
from .transport import Cluster
from .usage.monitor import UsageMonitor
from .waiter import Stopped, Waiter


class Controller:
    def __init__(
        self,
        training: Training,
        cluster: Cluster,
        checkpoints: CheckpointManager,
        sinks: Sequence[Sink],
        requests: Requests,
        faulty_places: set[str] | None = None,
        usage: UsageMonitor | None = None,
    ) -> None:
        """`faulty_places` is what the tasks of one flow run tell each other."""
        options = training.options
        self._faulty_places = set() if faulty_places is None else faulty_places
        self._training, self._cluster, self._checkpoints = training, cluster, checkpoints
        self._last_loss = LastLoss()
        self._sinks: list[Sink] = [CheckpointSink(checkpoints), self._last_loss, *sinks]
        self._policy = Policy(
            options.max_preemptions, TIMEOUTS, options.most_workers - options.least_workers, options.on_nan
        )
        self._history = History()
        self._furthest: dict[int, int] = {}  # by fit
        self._attempts = self._size = 0
        self._launched = 0  # the last attempt that came as far as that
        self._first_launch: float | None = None
        self._requests = requests
        self._growth = Growth(options.most_workers, self._room)
        save_seconds = options.save_every_seconds if options.integration else None  # a loop keeps its own time
        self._relay = RequestRelay(requests, options.time_budget_seconds, save_seconds, self._growth, self._emit)
        self._usage, self._reducer = usage or UsageMonitor(), Reducer()
        self._redone = RedoneSteps()
        self._failure: Exception | None = None  # the error of the last attempt, if it was still training
        self._has_snapshot = self._is_growing = False
        self.has_reused = False  # The training under the key had finished before this task run.
        self.gives_up = False  # No retry may follow, whatever the error.
        self.state: states.State = states.Idle()

    def run(self) -> bytes:
        """Returns the pickled results. After an error, calling it again is a retry.

        Raises Stopped after a stop was requested, once the ranks have had their grace.
        """
        self._refuse_empty_retry()
        waiter = Waiter(self._is_unwanted, lambda reason: self._emit(events.Waiting(reason)))
        while True:
            outcome = self._attempt(waiter)
            decision = self._decide(outcome)
            match decision.action:
                case Finish():
                    return outcome.result
                case Restart():
                    is_counted = outcome.interruption and outcome.interruption.is_preemption and not outcome.not_finite
                    counted = self._history.preemptions if is_counted else None
                    self._emit(
                        events.Restarting(
                            decision.cause, counted, self._policy.max_preemptions, bool(outcome.not_finite)
                        )
                    )
                case Retry(error) | GiveUp(error):
                    self._failure = None if self.was_cut_short else error
                    raise self._naming_output(error)

    @property
    def was_cut_short(self) -> bool:
        """Whether the ranks were asked to finish, by stop() or by the time budget."""
        return self._relay.finishing

    def must_finish(self) -> bool:
        return self._relay.finish_is_due(time.monotonic())

    def before_retry_delay(self, seconds: float) -> None:
        if not self._policy.holds_reservation_over(seconds):
            self.release()

    def release(self) -> None:
        state, self.state = self.state, states.Idle()
        if isinstance(state, states.Reserved):
            if state.gang.has_lost_a_node or self._cluster.connection_lost():
                self._checkpoints.expect_late_saves()
            with contextlib.ExitStack() as stack:
                stack.callback(lambda: self._emit(events.Released()))
                stack.callback(state.gang.close)
                self._finish_storing(state.gang)

    def _naming_output(self, error: Exception) -> Exception:
        if isinstance(error, RankError) and self._launched == self._attempts:
            rank = error.rank or 0
            if command := self._training.logs_command("--rank", rank, "--attempt", self._attempts):
                error.args = (f"{error}\n\nAll that rank {rank} has printed: {command}",)
        return error

    def _refuse_empty_retry(self) -> None:
        has_checkpoint = self._checkpoints.has_saved or self._has_snapshot
        if self._failure and self.must_finish() and not may_finish_after(self._failure, has_checkpoint=has_checkpoint):
            self.gives_up = True
            self._emit(Notice(0, "The task is asked to stop, so its last failure is final. A retry would not train."))
            raise self._failure

    def _is_unwanted(self) -> bool:
        """Returns whether to give up waiting: the task is cancelled, or is to finish before any rank has run."""
        return self._requests.is_cancelled() or (self._requests.finish.is_set() and self._first_launch is None)

    def _finish_storing(self, gang: Gang) -> None:
        waiter = self._last_waiter(time.monotonic() + TIMEOUTS.checkpoint_whole)
        waiter.reason = "the last snapshot to reach the storage"
        try:
            problem: object = gang.finish_storing(waiter)
            for snapshot in self._checkpoints.lacking(gang.rescuable):
                gang.rescue(snapshot)
                problem = gang.finish_storing(waiter)
        except Stopped:
            problem = "the time ran out"
        except ConnectionError:  # the nodes go on by themselves
            problem = None
            self._checkpoints.expect_late_saves()
        if problem:
            self._emit(Notice(0, f"The last snapshot of attempt {self._attempts} did not reach the storage: {problem}"))

    def _last_waiter(self, deadline: float = math.inf) -> Waiter:
        """Returns a waiter for work that goes on after a stop was requested, as long as there is time."""
        return Waiter(
            lambda: self._requests.seconds_left() <= 0 or time.monotonic() > deadline,
            lambda reason: self._emit(events.Waiting(reason)),
        )

    def _attempt(self, waiter: Waiter) -> Outcome:
        self._attempts += 1
        self._emit(events.AttemptStarted(self._attempts))
        failed_save = ""
        try:
            outcome = self._try_attempt(waiter)
            failed_save = outcome.interruption.failed_save if outcome.interruption else ""
            waiter.check()
            return outcome
        except BaseException as error:
            self.release()
            cause = "The task was cancelled or timed out." if isinstance(error, Stopped) else repr(error)
            self._emit(events.AttemptEnded("stopped", f"{cause}\n\n{failed_save}".strip(), failed_save=failed_save))
            raise

    def _try_attempt(self, waiter: Waiter) -> Outcome:
        try:
            while not isinstance(self.state, states.Running):
                self.state = self._next_state(self.state, waiter)
            gang = self.state.gang
            outcome = self._run_ranks(gang, waiter)
            self.state = states.Holding(gang)
            if outcome.error and not outcome.interruption and self._request.least:
                gone = gang.has_lost_a_node or not gang.healthy(self._request.share, waiter)
                outcome = replace(outcome, lost_capacity=gone)
            elif outcome.advanced and gang.has_lost_a_node:
                outcome = replace(outcome, lost_capacity=True)
        except Exception as error:
            gone = isinstance(self.state, states.Reserved) and self.state.gang.has_lost_a_node
            outcome = Outcome(error, lost_capacity=gone and bool(self._request.least))
            self.release()  # its nodes were left in the middle of something
        if not outcome.succeeded and self._cluster.connection_lost():
            return Outcome(PlacementError("The connection to Ray was lost.", retryable=True), disconnected=True)
        return outcome

    def _next_state(self, state: states.State, waiter: Waiter) -> states.State:
        """Does the work of a state on the way to Running."""
        match state:
            case states.Placing():
                return states.SettingUp(self._reserve(waiter))
            case states.SettingUp(gang):
                launch = self._training.launch(self._checkpoints)
                gang.set_up(launch, self._training.pack_arguments, waiter)
                self._emit(events.Placed(gang.placed()))
                return states.Running(gang)
            case states.Holding(gang):
                return states.CheckingHealth(gang)
            case states.CheckingHealth(gang):
                if not self._cluster.connection_lost() and gang.healthy(self._request.share, waiter):
                    return states.Running(gang)
                self._emit(events.Moving("A node or a GPU of the last attempt is no longer usable"))
                self.release()
        return states.Placing()

    def _reserve(self, waiter: Waiter) -> Gang:
        waiter = waiter.limited_to(self._training.options.placement_timeout_seconds)
        self._wait_for_key(waiter)
        self._cluster.connect(waiter)
        avoid = self._history.avoid | self._faulty_places
        gang = Gang(self._cluster.reserve(self._request_now(), avoid, waiter, self._emit), self._emit)
        self._emit(events.Reserved(gang.size, gang.size * self._request.gpus))
        if self._size not in (0, gang.size):
            self._emit(events.Resized(self._size, gang.size))
        self._size = gang.size
        self._growth.placed(gang.size, time.monotonic())
        return gang

    def _wait_for_key(self, waiter: Waiter) -> None:
        while not self._checkpoints.lease.acquire():
            waiter.reason = "another run to give up the checkpoint_key"
            waiter.sleep(TIMEOUTS.key_check * random.uniform(0.5, 1.5))
        waiter.reason = ""

    def _request_now(self) -> ResourceRequest:
        """Returns what to ask for. An elastic gang keeps its size while its newest checkpoint needs that."""
        request = self._request
        ranks = self._checkpoints.ranks_to_keep() if request.least and not self._is_growing else None
        if not (ranks and request.least and request.least <= ranks < request.workers):
            return request
        return replace(request, workers=ranks, least=request.least if request.least < ranks else None)

    def _room(self, faulty: frozenset[str] = frozenset()) -> int:
        if not isinstance(self.state, states.Reserved):
            return 0
        return self._cluster.room(self._request, self.state.gang.reservation, faulty | self._faulty_places)

    def _run_ranks(self, gang: Gang, waiter: Waiter) -> Outcome:
        options, target = self._training.options, self._training.job.target
        exact_for = gang.size if options.on_difference == "fail" else None
        checkpoints = self._checkpoints.begin_attempt(
            lambda stored: gang.verify(stored, waiter), gang.snapshots, self._training.call_id, exact_for
        )
        for uri, reason in checkpoints.passed_over:
            self._emit(events.CheckpointPassedOver(uri, reason))
        waiter.check()
        self._first_launch = self._first_launch or time.time()
        failures = self._attempts - 1
        attempt = Attempt(
            number=self._attempts,
            token=checkpoints.token,
            generation=checkpoints.generation,
            offered=checkpoints.offered,
            gpu_share=self._request.share,
            first_launch=self._first_launch,
            seconds_between_failures=(time.time() - self._first_launch) / failures if failures else math.inf,
            finishing=self._relay.begin_attempt(time.monotonic()),
            more_arguments=self._training.more_arguments(self._checkpoints.folder),
            nan=replace(self._history.nan.plan, checks=options.on_nan != "ignore"),
            redo=self._redone.plan(checkpoints.token, {} if self._training.rehearsal else checkpoints.offered),
            rehearsal=self._training.rehearsal() if self._training.rehearsal else None,
            prefect_context=self._training.prefect_context(),
        )
        self._note_progress(checkpoints.offered)
        self._launched, fit_id = attempt.number, next(iter(checkpoints.offered), 0)
        self._emit(events.Launching(attempt.number, checkpoints.resume, bool(attempt.more_arguments), fit_id))
        settings = MonitorSettings(
            options.stall_timeout_seconds,
            options.grace_seconds,
            target.output_is_progress,
            TIMEOUTS,
            options.collective_timeout_seconds,
        )
        with self._training.shards(gang.hosts_of_ranks) as shards:
            outcome = gang.run(replace(attempt, shards=shards), settings, self._relay, self._last_waiter())
        if not outcome.succeeded:
            offers = self._checkpoints.offers([*gang.snapshots, *gang.rescuable])
            outcome = replace(outcome, advanced=self._note_progress(offers))
        for snapshot in () if outcome.succeeded else self._checkpoints.lacking(gang.snapshots):
            gang.keep_snapshot(snapshot)
            self._has_snapshot = True
        if outcome.not_finite:
            return replace(outcome, newest=self._newest(outcome.not_finite, attempt, gang))
        if not outcome.succeeded or attempt.rehearsal:
            return outcome
        self._judge_success(outcome)
        result = gang.fetch_result(waiter, of_all=options.results == "all") if target.has_result else b""
        return replace(outcome, result=result)

    def _note_progress(self, offers: Mapping[int, Offer]) -> bool:
        """Returns whether a fit would now resume from further on than ever before."""
        further = {fit: offer.progress for fit, offer in offers.items() if offer.progress > self._furthest.get(fit, 0)}
        self._furthest |= further
        return bool(further)

    def _judge_success(self, outcome: Outcome) -> None:
        """Raises where all ranks have returned, but there is evidence against their result."""
        if self._training.options.on_nan != "ignore":
            self._last_loss.require_finite()
        self._checkpoints.require_all_kept(was_cut_short=self.was_cut_short)
        if outcome.exit_was_cut:
            idle = f"an exit handler or a thread has made no progress for {TIMEOUTS.exit_handlers:g} s"
            self._emit(Notice(0, f"Ranks that had returned were killed: {idle}. Finish its work before returning."))

    def _newest(self, found: NotFinite, attempt: Attempt, gang: Gang) -> Checkpoint | None:
        offers = attempt.offered if found.was_restored else self._checkpoints.offers(gang.snapshots)
        return offers[found.fit_id].checkpoint if found.fit_id in offers else None

    def _decide(self, outcome: Outcome) -> Decision:
        faulty, other_hosts, room = self._policy.faulty_after(outcome, self._history), False, False
        with contextlib.suppress(ConnectionError):  # The next attempt will find that error too.
            other_hosts = bool(outcome.suspects) and len(self._cluster.hosts()) > 1
            room = bool(faulty) and self._room(faulty) > 0
        decision = self._policy.decide(outcome, self._history, other_hosts=other_hosts, room_elsewhere=room)
        self._history, self._is_growing = decision.history, decision.result == "resized"
        self._faulty_places |= decision.history.faulty
        failed_save = outcome.interruption.failed_save if outcome.interruption else ""
        rank = getattr(outcome.interruption.error if outcome.interruption else outcome.error, "rank", None)
        self._emit(
            events.AttemptEnded(decision.result, decision.cause, outcome.stacks, failed_save, rank, outcome.stalled)
        )
        if decision.why_move:
            self._emit(events.Moving(decision.why_move))
        elif decision.move and outcome.suspects and not isinstance(decision.action, GiveUp):
            self._emit(events.Moving("A node of the last attempt was lost or preempted"))
        if decision.pass_over:
            self._checkpoints.pass_over(decision.pass_over.uri)
        if decision.move:
            self.release()
        return decision

    @functools.cached_property
    def _request(self) -> ResourceRequest:
        gpus = self._training.options.gpus_per_worker
        if gpus == "auto":
            gpus = float(any(host.gpus for host in self._cluster.hosts()))
            for trouble in () if gpus else self._cluster.driver_trouble():
                raise DeviceError(f'gpus_per_worker="auto" finds no GPU. {trouble} To train on CPU, pass 0.')
            self._emit(events.DeviceKindChosen(on_gpu=bool(gpus)))
        return self._training.request(gpus)

    def _emit(self, raw: Event) -> None:
        self.has_reused = isinstance(raw, Reused) or (self.has_reused and not isinstance(raw, events.Launching))
        for event in self._reducer.apply(raw):
            for sink in self._sinks:
                sink(event)
            for finding in (*self._usage.record(event, time.monotonic()), *self._redone.record(event)):
                self._emit(finding)
