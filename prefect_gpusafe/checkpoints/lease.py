"""A run's lease on its folder. It keeps a second run off a key, and shields a live run's checkpoints from pruning."""

import contextlib
import hashlib
import re
import secrets
import threading
import time

from ..common.timeouts import TIMEOUTS
from ..errors import StorageError
from . import storage
from .format import is_key_folder


class Lease:
    """Says that a run uses a folder. A key's folder has one at a time. A thread renews it until it is released."""

    def __init__(self, folder: str, flow_try: tuple[str, int] | None = None) -> None:
        """`flow_try` is the flow run's id and its count of tries. The lease's name holds both."""
        flow_run_id, count = flow_try or (secrets.token_hex(), 0)
        self._of_flow_run = f"{folder}/claim-{hashlib.sha256(flow_run_id.encode()).hexdigest()[:6]}"
        self._of_try = f"{self._of_flow_run}{count % 256:02x}"
        self.folder, self.uri = folder, f"{self._of_try}{secrets.token_hex(2)}"
        self.is_held = self.is_lost = False
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._renew, name="gpusafe-lease", daemon=True)

    def acquire(self) -> bool:
        """Returns whether it is held. Of two runs that ask at once, at least one sees the other, and steps back."""
        if self.is_held:
            return True
        self._remove_those_of_other_tries()
        if self._others():
            return False
        self._write()
        if others := self._others():
            storage.remove(self.uri)
        else:
            self.is_held = True
            self._thread.start()
        return not others

    def release(self) -> None:
        self._released.set()
        if self.is_held:
            self._thread.join()
            storage.remove(self.uri)

    def _remove_those_of_other_tries(self) -> None:
        """Another try of this flow run has died. Its lease would keep this one off a key, and prevent pruning."""
        for lease in _leases(self.folder):
            if lease.startswith(self._of_flow_run) and not lease.startswith(self._of_try):
                storage.remove(lease)

    def _others(self) -> set[str]:
        """Returns the leases in the way."""
        return set(live_leases(self.folder)) - {self.uri} if is_key_folder(self.folder) else set()

    def _renew(self) -> None:
        while not (self._released.wait(TIMEOUTS.lease_renewal) or self.is_lost):
            with contextlib.suppress(StorageError):  # the next renewal comes well before it lapses
                self.is_lost = self.uri not in live_leases(self.folder) and bool(self._others())
                if not self.is_lost and storage.names(self.folder):  # writing would hide a lost mount
                    self._write()

    def _write(self) -> None:
        storage.write(self.uri, str(int(time.time() + TIMEOUTS.lease)).encode())


def live_leases(folder: str) -> list[str]:
    return [lease for lease in _leases(folder) if int(storage.read(lease) or 0) > time.time()]


def _leases(folder: str) -> list[str]:
    return [f"{folder}/{name}" for name in storage.names(folder) if re.fullmatch("claim-[0-9a-f]{12}", name)]
