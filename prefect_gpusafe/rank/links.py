"""Direct connections between ranks. They meet through the rendezvous store, and only its users are let in."""

import contextlib
import ipaddress
import pickle
import secrets
import socket
import time
from collections.abc import Iterator, Sequence
from typing import Any

from .rendezvous import store_address

TOKEN_BYTES = 16
GREETING_SECONDS = 30  # A stranger that connects and says nothing holds a rank up for this long.


class Link:
    """A connection to one other rank. One thread at a time may use it."""

    def __init__(self, connection: socket.socket, timeout_seconds: float) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        connection.settimeout(timeout_seconds)
        self._connection, self._incoming, self._timeout_seconds = connection, connection.makefile("rb"), timeout_seconds

    def send(self, value: object) -> None:
        self.send_bytes(pickle.dumps(value))

    def receive(self) -> Any:
        with _outlasting_the_peer(self._timeout_seconds):
            return pickle.load(self._incoming)

    def send_bytes(self, data: bytes | memoryview) -> None:
        with _outlasting_the_peer(self._timeout_seconds):
            self._connection.sendall(data)

    def receive_into(self, buffer: memoryview) -> None:
        with _outlasting_the_peer(self._timeout_seconds):
            if self._incoming.readinto(buffer) < len(buffer):
                raise EOFError


@contextlib.contextmanager
def _outlasting_the_peer(timeout_seconds: float) -> Iterator[None]:
    """Holds a broken connection's error back until the timeout, so that only the first cause raises one."""
    began = time.monotonic()
    try:
        yield
    except (EOFError, ConnectionError, TimeoutError, pickle.UnpicklingError) as error:
        time.sleep(max(0, began + timeout_seconds - time.monotonic()))
        raise TimeoutError(f"Another rank has not answered for {timeout_seconds:g} s.") from error


def meet(store: Any, rank: int, callee: int | None, callers: Sequence[int]) -> tuple[Link | None, list[Link]]:
    """Connects to one rank, and waits for those that connect to this one. The store's timeout holds for the links."""
    seconds, token = store.timeout.total_seconds(), secrets.token_bytes(TOKEN_BYTES)
    outgoing, incoming = None, dict[int, Link]()
    with contextlib.ExitStack() as stack, _outlasting_the_peer(seconds):
        if callers:
            listener, host = _listen()
            stack.enter_context(listener).settimeout(seconds)
            store.set(f"listener-{rank}", pickle.dumps(((host, listener.getsockname()[1]), token)))
        if callee is not None:
            address, callees_token = pickle.loads(store.get(f"listener-{callee}"))
            outgoing = Link(socket.create_connection(address, seconds), seconds)
            outgoing.send_bytes(callees_token + rank.to_bytes(4))
        while len(incoming) < len(callers):
            connection = listener.accept()[0]
            if (caller := _greeted_by(connection, token)) is None:
                connection.close()
            else:
                incoming[caller] = Link(connection, seconds)
    return outgoing, [incoming[caller] for caller in callers]


def _greeted_by(connection: socket.socket, token: bytes) -> int | None:
    connection.settimeout(GREETING_SECONDS)
    with contextlib.suppress(OSError):
        greeting = connection.recv(TOKEN_BYTES + 4)
        if secrets.compare_digest(greeting[:-4], token):
            return int.from_bytes(greeting[-4:])
    return None


def _listen() -> tuple[socket.socket, str]:
    """Listens at the address by which this node reaches the store. Also returns the host that the others must call."""
    store = store_address()
    routes = socket.getaddrinfo(*store, type=socket.SOCK_DGRAM)
    family, kind, *_, address = min(routes, key=lambda route: route[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # This sends nothing.
        own = probe.getsockname()[0]
    # Under torchrun, the first node's own name may lead to loopback there, and to its real address elsewhere.
    if ipaddress.ip_address(own).is_loopback and store.host not in (address[0], "localhost"):
        return socket.create_server(("", 0), family=family), store.host
    return socket.create_server((own, 0), family=family), own
