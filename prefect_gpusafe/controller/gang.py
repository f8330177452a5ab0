"""Drives the nodes of one reservation through their attempts."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from ..checkpoints import damage, storage
from ..checkpoints.format import SMALL_BYTES, RankSave
from ..checkpoints.markers import StoredCheckpoint
from ..checkpoints.snapshots import RESCUED
from ..common.timeouts import TIMEOUTS
from ..devices.gpu import Gpu, arrange, mask_order
from ..errors import GPUSafeError, RankError
from ..protocol import messages
from ..protocol.assignment import Attempt, Launch, RankInfo
from ..protocol.messages import Command, Event
from .events import PlacedRank, Sink
from .monitor import AttemptMonitor, Culprit, MonitorSettings, Outcome
from .requests import RequestRelay
from .transport import Node, NodeLostError, Reply, Reservation
from .waiter import SLICE_SECONDS, Waiter

T = TypeVar("T")
E = TypeVar("E", bound=Event)


@dataclass(eq=False)
class _Member:
    """One node of the gang."""

    node: Node
    gpus: list[Gpu]  # in the order of the mask
    ranks: tuple[RankInfo, ...]
    silence_left: float  # seconds without an answer, after which it is lost
    mask: str = ""
    lost: bool = False
    unkillable: bool = False  # a process of the last attempt is left
    ended: messages.Ended | None = None  # It says what the node's memory holds, until the next attempt starts.


class Gang:
    def __init__(self, reservation: Reservation, emit: Sink) -> None:
        self.reservation, self._emit = reservation, emit
        self._members = [_member(reservation, index) for index in range(len(reservation.nodes))]
        self._polls: dict[Reply[list[Event] | None], _Member] = {}
        self._storing = False

    @property
    def size(self) -> int:
        return len(self._members) * self.reservation.ranks_per_node

    @property
    def has_lost_a_node(self) -> bool:
        return any(member.lost for member in self._members)

    @property
    def snapshots(self) -> list[RankSave]:
        """The snapshots that the last attempt left whole on all nodes."""
        held = (part for member in self._members if member.ended and not member.lost for part in member.ended.snapshots)
        return whole_on_all(list(held), len(self._members))

    @property
    def rescuable(self) -> list[RankSave]:
        """The snapshots that the surviving nodes can store with their replicas, under the names they would get."""
        held: list[RankSave] = []
        for before, member in self._neighbours():
            if member.ended and not member.lost:
                held += [*member.ended.snapshots, *(member.ended.replicas if before.lost else ())]
        whole = whole_on_all(held, len(self._members)) if self.has_lost_a_node else []
        return [replace(part, uri=part.uri + RESCUED) for part in whole]

    @property
    def hosts_of_ranks(self) -> list[str]:
        return [member.node.host.id for member in self._members for _ in member.ranks]

    def close(self) -> None:
        self.reservation.release([member.node.host.id for member in self._members if member.lost])

    def set_up(self, launch: Launch, pack_arguments: Callable[[], bytes], waiter: Waiter) -> None:
        """Finalizes each node's mask, starts its launcher, and brings it the arguments."""
        members, waiter = self._members, waiter.saying("the nodes to import torch")
        masks = [member.node.set_up(launch, member.gpus, self._address(member)) for member in members]
        for member, mask in zip(members, masks, strict=True):
            member.mask = self._answer(member, mask, waiter)
        deliveries = self.reservation.deliver(pack_arguments())  # The launchers import torch meanwhile.
        for member, delivery in zip(members, deliveries, strict=True):
            self._answer(member, delivery, waiter)
        self._polls = {member.node.poll(): member for member in members}
        self._expect(messages.Ready, len(members), waiter)

    def placed(self) -> list[PlacedRank]:
        return [
            PlacedRank(info, member.node.host.address, member.node.host.name, member.gpus, member.mask)
            for member in self._members
            for info in member.ranks
        ]

    def healthy(self, share: float, waiter: Waiter) -> bool:
        """Returns whether the next attempt can use this reservation again."""
        if self._polls and self.reservation.wait(list(self._polls), 0):  # a node may have gone meanwhile
            self._receive(waiter)
        try:
            return all(self._usable(member, share, waiter) for member in self._members)
        except NodeLostError:
            return False

    def verify(self, stored: StoredCheckpoint, waiter: Waiter) -> str | None:
        """Returns why a checkpoint fails its checksums, or None.

        The nodes do the reading, except of a small checkpoint on a disk.
        """
        if storage.is_local(stored.uri) and stored.size <= SMALL_BYTES:
            return damage.by_checksums(stored, stored.files())
        for index, member in enumerate(self._members):
            member.node.send(messages.Verify(stored, index, len(self._members)))
        waiter = waiter.limited_to(None)
        waiter.reason = f"the nodes to verify the checkpoint of step {stored.step}"
        answers = self._expect(messages.Verified, len(self._members), waiter)
        return next((answer.damage for answer in answers if answer.damage), None)

    def run(self, attempt: Attempt, settings: MonitorSettings, relay: RequestRelay, waiter: Waiter) -> Outcome:
        """Runs the ranks once. When this returns, none of their processes is left on a node that answers."""
        waiter.check()
        first = self._members[0]
        host = self._address(first) or "127.0.0.1"
        first.node.send(messages.OpenStore(host))
        [store] = self._expect(messages.StoreOpen, 1, waiter)

        for member in self._members:
            member.ended = None
            member.node.send(messages.Start(attempt, member.ranks, host, store.port))
        names = [member.node.host.name for member in self._members for _ in member.ranks]
        monitor = AttemptMonitor(names, settings, time.monotonic())
        while not monitor.over(time.monotonic()):
            for _, event in self._receive(waiter):
                self._broadcast(*monitor.record(event, time.monotonic()))
            self._broadcast(*relay.commands(monitor, time.monotonic()))

        for event in self._end(waiter, messages.End(monitor.wants_stacks, waits_for_snapshots=monitor.all_returned)):
            monitor.record(event, time.monotonic())
        return self._outcome(monitor, attempt)

    def _outcome(self, monitor: AttemptMonitor, attempt: Attempt) -> Outcome:
        outcome = monitor.outcome()
        preempted = outcome.interruption.node if outcome.interruption else None
        suspects = (m.node.host.id for m in self._members if m.lost or m.unkillable or m.node.host.name == preempted)
        rank, step = monitor.suspect_rank(outcome.error), monitor.stuck_at()
        culprit = None if rank is None else self._culprit(rank, certain=monitor.hung_device is not None)
        advanced = any(snapshot.generation == attempt.generation for snapshot in self.snapshots)
        offered = (offer.checkpoint for offer in attempt.offered.values())
        opened = next((checkpoint for checkpoint in offered if checkpoint.step == step and not advanced), None)
        return replace(outcome, suspects=frozenset(suspects), culprit=culprit, failed_resume=opened)

    def _culprit(self, rank: int, *, certain: bool) -> Culprit:
        member = self._members[rank // self.reservation.ranks_per_node]
        host, info = member.node.host, member.ranks[rank % self.reservation.ranks_per_node]
        if gpus := [member.gpus[ordinal] for ordinal, _ in info.gpus]:
            name = f"GPU {', '.join(gpu.id for gpu in gpus)} of {host.name}"
            return Culprit(frozenset(host.gpu_id(gpu.slot) for gpu in gpus), name, certain)
        return Culprit(frozenset([host.id]), host.name, certain)

    def keep_snapshot(self, snapshot: RankSave) -> None:
        self._broadcast(messages.KeepSnapshot(snapshot.uri))
        self._storing = True

    def rescue(self, snapshot: RankSave) -> None:
        for before, member in self._neighbours():
            if not member.lost:
                member.node.send(messages.Rescue(snapshot, with_replicas=before.lost))
        self._storing = True

    def finish_storing(self, waiter: Waiter) -> GPUSafeError | None:
        """Waits until all snapshots that are to be kept are in the storage, or gives the reason why one is not."""
        events = list(self._end(waiter, messages.End())) if self._storing else []
        return next((event.error for event in events if isinstance(event, messages.CheckFailed)), None)

    def fetch_result(self, waiter: Waiter, *, of_all: bool) -> bytes:
        replies = {member: member.node.fetch_result() for member in (self._members if of_all else self._members[:1])}
        return b"".join(self._answer(*reply, waiter.saying("the result")) for reply in replies.items())

    def _neighbours(self) -> Iterator[tuple[_Member, _Member]]:
        """Yields each node, after the one whose replicas it holds."""
        return itertools.pairwise([self._members[-1], *self._members])

    def _address(self, member: _Member) -> str | None:
        """Returns the node's address, or None in a gang of one node, which stays on loopback."""
        return member.node.host.address if len(self._members) > 1 else None

    def _usable(self, member: _Member, share: float, waiter: Waiter) -> bool:
        if member.lost or member.unkillable or not member.gpus:
            return not (member.lost or member.unkillable)
        examined = member.node.examine([gpu.slot for gpu in member.gpus], share)
        return not any(
            gpu.fault for gpu in self._wait_for(examined, waiter.saying("a health check"), TIMEOUTS.examination)
        )

    def _wait_for(self, reply: Reply[T], waiter: Waiter, limit: float) -> T:
        if not waiter.until(lambda seconds: self.reservation.wait([reply], seconds), limit):
            raise NodeLostError(f"Its agent has not answered for {limit:g} s.")
        return reply.result()

    def _answer(self, member: _Member, reply: Reply[T], waiter: Waiter) -> T:
        try:
            return self._wait_for(reply, waiter, TIMEOUTS.first_answer)
        except NodeLostError as error:
            member.lost = True
            raise RankError(f"Lost {member.node.host.name}: {error}") from error

    def _broadcast(self, *commands: Command) -> None:
        for command, member in itertools.product(commands, self._members):
            if not member.lost:
                member.node.send(command)

    def _end(self, waiter: Waiter, end: messages.End) -> Iterator[Event]:
        """Ends the attempt, and yields the nodes' events until their ranks are gone and their uploads are done."""
        self._storing = False
        self._broadcast(end)
        ending, waiter = set(self._members), waiter.saying("the nodes to end their ranks and finish their uploads")
        while any(not member.lost for member in ending):
            for member, event in self._receive(waiter):
                yield event
                if isinstance(event, messages.Ended):
                    ending.remove(member)
                    member.ended, member.unkillable = event, event.unkillable
                    self._storing |= event.is_storing

    def _expect(self, kind: type[E], count: int, waiter: Waiter) -> Sequence[E]:
        answers: list[E] = []
        while len(answers) < count:
            for _, event in self._receive(waiter):
                if isinstance(event, messages.CheckFailed):
                    raise event.error
                if isinstance(event, messages.NodeLost):
                    raise RankError(f"Lost {event.node}: {event.reason}")
                if isinstance(event, kind):
                    answers.append(event)
        return answers

    def _receive(self, waiter: Waiter) -> list[tuple[_Member, Event]]:
        """Returns the events that the nodes send within a moment. The sinks get them first."""
        waiter.check()
        began = time.monotonic()
        answered = set(self.reservation.wait(list(self._polls), SLICE_SECONDS))
        # Time that this process spent on other things, or asleep, is not the nodes' silence.
        waited = min(time.monotonic() - began, 2 * SLICE_SECONDS)
        received: list[tuple[_Member, Event]] = []
        for poll, member in list(self._polls.items()):
            events = poll.result() if poll in answered else None
            member.silence_left = member.silence_left - waited if events is None else TIMEOUTS.node_silence
            if member.silence_left < 0:
                events = [messages.NodeLost(member.node.host.name, "It stopped answering. Check the network.")]
            member.lost = any(isinstance(event, messages.NodeLost) for event in events or ())
            if poll in answered or member.lost:
                del self._polls[poll]
                if not member.lost:
                    self._polls[member.node.poll()] = member
            received += [(member, event) for event in events or ()]
        for _, event in received:
            self._emit(event)
        return received


def whole_on_all(in_memory: Sequence[RankSave], nodes: int) -> list[RankSave]:
    holders = Counter(part.uri for part in in_memory)
    return [part for part in in_memory if part.rank == 0 and holders[part.uri] == nodes]


def _member(reservation: Reservation, index: int) -> _Member:
    """Ranks are numbered node by node."""
    node, count = reservation.nodes[index], reservation.ranks_per_node
    by_slot = {gpu.slot: gpu for gpu in node.gpus}
    gpus = [by_slot[slot] for slot in mask_order(list(by_slot), count)]
    ranks = tuple(
        RankInfo(
            rank=index * count + local_rank,
            local_rank=local_rank,
            node_rank=index,
            local_world_size=count,
            num_nodes=len(reservation.nodes),
            world_size=count * len(reservation.nodes),
            gpus=tuple((ordinal, gpus[ordinal].uuid) for ordinal in ordinals),
        )
        for local_rank, ordinals in enumerate(arrange(len(gpus), count))
    )
    return _Member(node, gpus, ranks, TIMEOUTS.first_answer)
