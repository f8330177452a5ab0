"""A lease is a file that says until when a live run is using a folder."""

import contextlib
import re
import secrets
import threading
import time

from ..errors import StorageError
from ..timeouts import TIMEOUTS
from . import storage


class Lease:
    """A thread renews it until it is released."""

    def __init__(self, folder: str) -> None:
        self._folder, self.uri = folder, f"{folder}/claim-{secrets.token_hex(6)}"
        self._write()
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._renew, name="gpusafe-lease", daemon=True)
        self._thread.start()

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        storage.remove(self.uri)

    def _renew(self) -> None:
        while not self._released.wait(TIMEOUTS.lease_renewal):
            with contextlib.suppress(StorageError):  # the next renewal comes well before it lapses
                if storage.names(self._folder):  # writing would make a lost mount look like an empty folder
                    self._write()

    def _write(self) -> None:
        storage.write(self.uri, str(int(time.time() + TIMEOUTS.lease)).encode())


def live_leases(folder: str) -> list[str]:
    leases = [f"{folder}/{name}" for name in storage.names(folder) if re.fullmatch("claim-[0-9a-f]{12}", name)]
    return [lease for lease in leases if int(storage.read(lease) or 0) > time.time()]
