"""A gang's agents and placement groups, for as long as it holds them."""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import ray

from .link import LINK
from .node import RayNode, RayReply


@dataclass(frozen=True)
class RayReservation:
    nodes: list[RayNode]
    ranks_per_node: int
    groups: contextlib.ExitStack
    generation: int  # of the connection

    def deliver(self, arguments: bytes) -> list[RayReply]:
        LINK.require(self.generation)
        stored = ray.put(arguments)  # once, for all nodes
        return [node.deliver(stored) for node in self.nodes]

    def wait(self, replies: Sequence[Any], seconds: float) -> list[RayReply]:
        LINK.require(self.generation)
        by_ref = {reply.ref: reply for reply in replies}
        ready, waiting = ray.wait(list(by_ref), timeout=seconds)
        if ready and waiting:
            ready += ray.wait(waiting, num_returns=len(waiting), timeout=0)[0]
        return [by_ref[ref] for ref in ready]

    def release(self, lost: Collection[str]) -> None:
        if ray.is_initialized():  # or all went with the connection, and any call would start a new Ray
            with self.groups as stack:
                for node in self.nodes:
                    stack.callback(node.close, lost=node.host.id in lost)
