"""Messages over a private socket pair, between the processes of one node."""

import pickle
import socket
import threading
from typing import Any


class Wire:
    """Unlike a multiprocessing connection, it never blocks on a message that its sender left unfinished."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self._buffer = bytearray()
        self._sending = threading.RLock()

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        with self._sending:
            self.socket.sendall(len(data).to_bytes(8) + data)

    def receive(self) -> list[Any]:
        """Reads once, and returns the messages that are now complete. Raises EOFError at the end."""
        try:
            data = self.socket.recv(1 << 20)
        except ConnectionResetError:
            data = b""
        if not data:
            raise EOFError
        self._buffer += data
        messages = []
        while len(self._buffer) >= (end := 8 + int.from_bytes(self._buffer[:8])):
            messages.append(pickle.loads(self._buffer[8:end]))
            del self._buffer[:end]
        return messages
