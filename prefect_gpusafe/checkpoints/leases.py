"""A lease is a file that says until when a live run is using a folder."""

import re
import secrets
import time

from ..timeouts import TIMEOUTS
from . import storage


class Lease:
    def __init__(self, folder: str) -> None:
        self.uri = f"{folder}/claim-{secrets.token_hex(6)}"
        self._write()

    def renew_if_due(self) -> None:
        if time.monotonic() > self._written + TIMEOUTS.lease_renewal / 2:
            self._write()

    def release(self) -> None:
        storage.remove(self.uri)

    def _write(self) -> None:
        storage.write(self.uri, str(int(time.time() + TIMEOUTS.lease)).encode())
        self._written = time.monotonic()


def live_leases(folder: str) -> list[str]:
    leases = [f"{folder}/{name}" for name in storage.names(folder) if re.fullmatch("claim-[0-9a-f]{12}", name)]
    return [lease for lease in leases if int(storage.read(lease) or 0) > time.time()]
