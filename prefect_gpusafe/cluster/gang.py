"""Steers the nodes of one reservation through their attempts, from the flow process."""

import time
from collections.abc import Callable
from typing import Any

import ray

from .. import messages
from ..devices.gpu import arrange, mask_order
from ..errors import RankError
from ..messages import Attempt, Command, Event, RankInfo
from ..timeouts import TIMEOUTS
from .agent import Launch
from .monitor import AttemptMonitor, Outcome
from .node import Node, NodeGone
from .placement import Reservation
from .waiter import SLICE_SECONDS, Waiter


class Gang:
    def __init__(self, reservation: Reservation, observe: Callable[[Event], None]) -> None:
        self.nodes, self._ranks = reservation.nodes, reservation.ranks_per_node
        self._release = reservation.release
        self._observe = observe
        self._script = False
        self._polls: dict[Any, Node] = {}
        self._silence: dict[Node, float] = {}  # how much more of it is borne
        self._sending: dict[Node, Any] = {}

    def close(self) -> None:
        """Ends the nodes' processes, and then gives the reservation back."""
        if ray.is_initialized():  # or both went with the connection, and any call would start a new Ray
            self._release.close()

    def set_up(self, launch: Launch, pack: Callable[[], bytes], waiter: Waiter) -> None:
        """Finalizes each node's mask, starts its launcher, and brings it the arguments."""
        self._script = launch.job.target.is_script
        setups = []
        for node in self.nodes:
            if by_slot := {gpu.slot: gpu for gpu in node.gpus}:
                node.gpus = [by_slot[slot] for slot in mask_order(list(by_slot), self._ranks)]
            address = node.host.address if self.nodes[1:] else None
            setups.append(node.agent.setup.remote(launch, node.gpus, node.host.name, address))
        for node, setup in zip(self.nodes, setups, strict=True):
            node.mask = self._result(node, setup, waiter)
        arguments = ray.put(pack())  # while the launchers import torch
        for node, delivery in [(node, node.agent.deliver.remote(arguments)) for node in self.nodes]:
            self._result(node, delivery, waiter)
        self._polls = {node.agent.poll.remote(): node for node in self.nodes}
        self._silence = dict.fromkeys(self.nodes, TIMEOUTS.first_answer)
        self._await(messages.Ready, self.nodes, waiter)

    def ranks(self, node: Node) -> tuple[RankInfo, ...]:
        """Ranks are numbered node by node."""
        index, ranks = self.nodes.index(node), self._ranks
        ordinals = arrange(len(node.gpus), ranks)
        return tuple(
            RankInfo(
                rank=index * ranks + local,
                local_rank=local,
                node_rank=index,
                local_world_size=ranks,
                num_nodes=len(self.nodes),
                gpus=tuple((ordinal, node.gpus[ordinal].uuid) for ordinal in ordinals[local]),
            )
            for local in range(ranks)
        )

    def healthy(self, share: float, waiter: Waiter) -> bool:
        """Whether the next attempt can use this reservation again."""
        try:
            if self._polls and ray.wait(list(self._polls), timeout=0)[0]:  # a node may have gone meanwhile
                self._events(waiter)
            for node in self.nodes:
                slots = [gpu.slot for gpu in node.gpus]
                if node.lost or (slots and any(gpu.fault for gpu in node.examine(slots, share, waiter))):
                    return False
        except NodeGone:
            return False
        return True

    def attempt(self, attempt: Attempt, stall: float | None, grace: float, waiter: Waiter) -> Outcome:
        """Runs the ranks once. When this returns, none of their processes is left on a node that answers."""
        waiter.check()
        first = self.nodes[0]
        host = first.host.address if self.nodes[1:] else "127.0.0.1"
        self._send(first, messages.OpenStore(host))
        [store] = self._await(messages.StoreOpen, [first], waiter)

        for node in self.nodes:
            self._send(node, messages.Start(attempt, self.ranks(node), host, store.port))
        names = [node.host.name for node in self.nodes for _ in range(self._ranks)]
        watch = AttemptMonitor(names, stall, grace, time.monotonic(), output_counts=self._script)
        while not watch.over(time.monotonic()):
            for _, event in self._events(waiter):
                for command in watch.record(event, time.monotonic()):
                    self._broadcast(command)

        self._broadcast(messages.End(watch.wants_stacks))
        ending = set(self.nodes)
        while any(not node.lost for node in ending):
            for node, event in self._events(waiter):
                watch.record(event, time.monotonic())
                if isinstance(event, messages.Ended):
                    ending.remove(node)
        return watch.outcome()

    def result(self, waiter: Waiter) -> bytes:
        packed: bytes = self._result(self.nodes[0], self.nodes[0].agent.result.remote(), waiter)
        return packed

    def _result(self, node: Node, ref: Any, waiter: Waiter) -> Any:
        try:
            return node.result(ref, waiter)
        except NodeGone as error:
            node.lost = True
            raise RankError(f"Lost {node.host.name}: {error}") from error

    def _send(self, node: Node, command: Command) -> None:
        self._sending[node] = node.agent.send.remote(command, after=self._sending.get(node))

    def _broadcast(self, command: Command) -> None:
        for node in self.nodes:
            if not node.lost:
                self._send(node, command)

    def _await(self, kind: type[Event], nodes: list[Node], waiter: Waiter) -> list[Any]:
        answers: list[Event] = []
        while len(answers) < len(nodes):
            for _, event in self._events(waiter):
                if isinstance(event, messages.CheckFailed):
                    raise event.error
                if isinstance(event, messages.NodeLost):
                    raise RankError(f"Lost {event.node}: {event.reason}")
                if isinstance(event, kind):
                    answers.append(event)
        return answers

    def _events(self, waiter: Waiter) -> list[tuple[Node, Event]]:
        """What the nodes say within a moment."""
        waiter.check()
        began = time.monotonic()
        ray.wait(list(self._polls), timeout=SLICE_SECONDS)
        # Time that this process spent on other things, or asleep, is not the nodes' silence.
        waited = min(time.monotonic() - began, 2 * SLICE_SECONDS)
        ready = set(ray.wait(list(self._polls), num_returns=len(self._polls), timeout=0)[0])
        heard: list[tuple[Node, Event]] = []
        for poll, node in list(self._polls.items()):
            events = self._collect(poll, node) if poll in ready else None
            self._silence[node] = self._silence[node] - waited if events is None else TIMEOUTS.node_silence
            if self._silence[node] < 0:
                events = [messages.NodeLost(node.host.name, "It stopped answering. Check the network.")]
            node.lost = any(isinstance(event, messages.NodeLost) for event in events or ())
            if poll in ready or node.lost:
                del self._polls[poll]
                if not node.lost:
                    self._polls[node.agent.poll.remote()] = node
            heard += [(node, event) for event in events or ()]
        for _, event in heard:
            self._observe(event)
        return heard

    @staticmethod
    def _collect(poll: Any, node: Node) -> list[Event] | None:
        try:
            events: list[Event] | None = ray.get(poll)
        except ray.exceptions.RayError as error:
            return [messages.NodeLost(node.host.name, f"Its agent is gone. {error}")]
        return events
