"""Keeps flows that each embed a Ray on one machine off each other's shares of a GPU.

A claim is a lock on some of the hundred bytes of a file that stand for that GPU. The kernel drops it when its holder
dies. The file is /dev/null, which every user can open, and which no cleaner of temporary files removes.
"""

import fcntl
import hashlib
import math
import os
import struct

FILE_VARIABLE = "PREFECT_GPUSAFE_GPU_LOCK_FILE"
PARTS = 100  # the smallest fraction is one of these
_WAITING = "a gang waits"


class Claims:
    def __init__(self) -> None:
        self._file = os.open(os.environ.get(FILE_VARIABLE) or os.devnull, os.O_RDWR | os.O_CREAT, 0o666)

    def take(self, uuid: str, share: float) -> bool:
        """Claims all of the share, or nothing."""
        first, missing = _offset(uuid), _parts(share)
        for byte in range(first, first + PARTS):
            missing -= self._lock(fcntl.F_WRLCK, byte, 1)
            if not missing:
                return True
        self._lock(fcntl.F_UNLCK, first, PARTS)
        return False

    def could_take(self, uuid: str, share: float) -> bool:
        first = _offset(uuid)
        return sum(not self._held_by_another(byte) for byte in range(first, first + PARTS)) >= _parts(share)

    def release(self, *, waiting: bool = False) -> None:
        """Gives up all claims. With `waiting`, others can see that a gang has found too little room."""
        self._lock(fcntl.F_UNLCK, 0, 0)
        if waiting:
            self._lock(fcntl.F_RDLCK, _offset(_WAITING), 1)

    def stop_waiting(self) -> None:
        self._lock(fcntl.F_UNLCK, _offset(_WAITING), 1)

    def another_waits(self) -> bool:
        return self._held_by_another(_offset(_WAITING))

    def _lock(self, kind: int, start: int, length: int) -> bool:
        """Unlike lockf's, these locks belong to the open file, and not to the process."""
        try:
            fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, _flock(kind, start, length))
        except BlockingIOError:
            return False
        return True

    def _held_by_another(self, byte: int) -> bool:
        found = fcntl.fcntl(self._file, fcntl.F_OFD_GETLK, _flock(fcntl.F_WRLCK, byte, 1))
        return bool(struct.unpack_from("h", found)[0] != fcntl.F_UNLCK)


def _flock(kind: int, start: int, length: int) -> bytes:
    return struct.pack("hhqqi4x", kind, os.SEEK_SET, start, length, 0)


def _offset(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:6]) * PARTS


def _parts(share: float) -> int:
    """Returns the share in hundredths, rounded down so that three thirds fit."""
    return max(1, math.floor(share * PARTS + 1e-6))
