"""The rendezvous store of one attempt, in a process of its own so that the launcher stays free of threads."""

import signal
import socket
from typing import NoReturn


def listen(host: str) -> socket.socket:
    """Left to bind for itself, TCPStore would listen on every interface, and race others for its port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)


def serve(listener: socket.socket) -> NoReturn:
    from torch.distributed import TCPStore

    host, port = listener.getsockname()[:2]
    _store = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    while True:
        signal.pause()
