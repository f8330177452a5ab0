"""Where flows show their gangs, and where the command line leaves questions for them.

Each machine has a board in Prefect's home, and each standing cluster has one in Ray's key-value store. Nothing listens
for it, so only those can use a board who can already reach those files or that Ray.
"""

import contextlib
import json
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from ..common.timeouts import TIMEOUTS


class Values(Protocol):
    """JSON values by name, which several processes share."""

    def put(self, key: str, value: object) -> None: ...

    def delete(self, key: str) -> None: ...

    def read(self) -> dict[str, Any]: ...


class FileValues:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def put(self, key: str, value: object) -> None:
        self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._folder.mkdir(0o700, exist_ok=True)
        (draft := self._folder / f"{key}.draft").write_text(json.dumps(value))
        draft.replace(self._folder / f"{key}.json")

    def delete(self, key: str) -> None:
        (self._folder / f"{key}.json").unlink(missing_ok=True)

    def read(self) -> dict[str, Any]:
        values = {}
        for file in self._folder.glob("*.json"):
            with contextlib.suppress(FileNotFoundError, ValueError):  # It has gone, or a power cut has emptied it.
                values[file.stem] = json.loads(file.read_text())
        return values


class Board:
    def __init__(self, values: Callable[[str], Values]) -> None:
        self.flows = values("flows")  # one entry for each process, with all of its gangs
        self.requests = values("requests")
        self.answers = values("answers")

    @classmethod
    def in_home(cls, home: Path) -> "Board":
        return cls(lambda name: FileValues(home / "gpusafe-gangs" / name))

    def show(self, name: str, gangs: list[dict[str, Any]]) -> None:
        """Replaces this process's entry with these gangs."""
        if gangs:
            self.flows.put(name, {"process": _process(os.getpid()), "time": time.time(), "gangs": gangs})
        else:
            self.flows.delete(name)

    def gangs(self) -> list[dict[str, Any]]:
        """Lists the gangs of all flows, and removes what dead flows have left. The gangs of a silent flow say so."""
        gangs = []
        for name, entry in self.flows.read().items():
            silence, process = time.time() - entry["time"], entry["process"]
            has_died = process["where"] == _where() and process != _process(process["pid"])
            if has_died or silence > TIMEOUTS.forget_flow:
                self.flows.delete(name)
                continue
            about = {"flow_host": process["host"], "flow_pid": process["pid"]}
            if silence > TIMEOUTS.silent_flow:
                about |= {"state": "unknown", "waits_for": f"its flow's process, which is silent for {silence:.0f} s"}
            gangs += [gang | about for gang in entry["gangs"]]
        for values in (self.requests, self.answers):
            for name, value in values.read().items():
                if time.time() > value["time"] + TIMEOUTS.forget_flow:
                    values.delete(name)
        return gangs


def _where() -> str:
    """Processes that agree in this see each other under the same ids."""
    return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"


def _process(pid: int) -> dict[str, Any] | None:
    """The start tells a process from a later one with its id. It counts from the boot, since the clock may be set."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    if state == b"Z":
        return None
    started = int(fields[18])
    return {"host": socket.gethostname(), "where": _where(), "pid": pid, "started": started}
