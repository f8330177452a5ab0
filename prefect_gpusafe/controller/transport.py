"""All that the controller needs from a cluster and its nodes. Ray implements it, and so does the local transport."""

from collections.abc import Collection, Sequence
from typing import Any, Protocol, TypeVar

from ..devices.gpu import Gpu
from ..protocol.assignment import Launch
from ..protocol.messages import Command, Event
from .events import Sink
from .resources import Host, ResourceRequest
from .waiter import Waiter

T_co = TypeVar("T_co", covariant=True)


class NodeLostError(Exception):
    """The agent died, or its node did."""


class Reply(Protocol[T_co]):
    """The answer to a call, which may not have come yet."""

    def result(self) -> T_co:
        """Returns the value of a reply that has come. Raises NodeLostError if the agent is gone."""


class Node(Protocol):
    """The handle on one node's agent. No call waits for the node."""

    host: Host
    gpus: list[Gpu]  # the GPUs that the gang was granted there

    def examine(self, slots: Sequence[int], share: float) -> Reply[list[Gpu]]:
        """Asks for the present health of these GPUs."""

    def set_up(self, launch: Launch, gpus: Sequence[Gpu], address: str | None) -> Reply[str]:
        """Starts the launcher under a mask of these GPUs, and gives that mask. A lone node gets no `address`."""

    def send(self, command: Command) -> None:
        """Commands reach the launcher in the order of sending."""

    def poll(self) -> Reply[list[Event] | None]:
        """Asks for the launcher's next events, which are None until it has answered.

        A lost agent gives a NodeLost event.
        """

    def fetch_result(self) -> Reply[bytes]:
        """Asks for the pickled results of this node's ranks."""


class Reservation(Protocol):
    """The nodes of one gang, with their resources held."""

    @property
    def nodes(self) -> Sequence[Node]: ...

    @property
    def ranks_per_node(self) -> int: ...

    def deliver(self, arguments: bytes) -> Sequence[Reply[None]]:
        """Brings the pickled arguments to the nodes, with a reply from each."""

    def wait(self, replies: Sequence[Reply[Any]], seconds: float) -> Collection[Reply[Any]]:
        """Waits for any of the replies, and returns those that have come."""

    def release(self, lost: Collection[str]) -> None:
        """Ends the nodes' processes, and then frees the resources. It does not wait for the hosts in `lost`."""


class Cluster(Protocol):
    def hosts(self) -> list[Host]:
        """Returns the hosts that are alive."""

    def driver_trouble(self) -> list[str]:
        """Returns a sentence for each host that has a GPU driver which does not work."""

    def connect(self, waiter: Waiter) -> None:
        """Comes before each placement. After a break, it waits for a new connection."""

    def connection_lost(self) -> bool:
        """Returns whether the connection has broken since then, and all that was reserved over it is gone."""

    def room(self, request: ResourceRequest, held: Reservation, without: Collection[str]) -> int:
        """Returns the most workers that could be placed now in exchange for `held`.

        It is 0 while another gang waits.
        """

    def reserve(self, request: ResourceRequest, avoid: Collection[str], waiter: Waiter, emit: Sink) -> Reservation:
        """Waits for enough healthy GPUs, or raises. The places in `avoid` come last."""
