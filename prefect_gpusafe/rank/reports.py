"""Holds a rank's reports between its training loop, which never waits, and the thread that sends them."""

import sys
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..metrics import Report, Value, plain, snapshot

BACKLOG = 1000
SLOTS = 4096
SETTLE_SECONDS = 10
_UNWRITTEN = 0x7FF8_5AFE_5AFE_5AFE  # as a float, a NaN that no arithmetic gives


@dataclass(slots=True)
class _Awaited:
    slot: int
    is_float: bool
    value: Value | None = None


class _Readback:
    """Reads numbers from the GPU without `.item()`, which would leave it idle until the next step is queued.

    The GPU copies each into pinned memory when it gets there, and the sending thread watches that memory.
    That thread must make no CUDA call: one could wait behind a hung collective, or spoil a graph's capture.
    """

    def __init__(self) -> None:
        import torch

        with torch.inference_mode(False):
            words = torch.full((SLOTS,), _UNWRITTEN, dtype=torch.int64, device="cpu").pin_memory()
        self._tensors = words, words.view(torch.float64)
        self._arrays = [tensor.numpy() for tensor in self._tensors]
        self.free = deque(range(SLOTS))
        self.awaited: deque[_Awaited] = deque()

    def start(self, tensor: Any) -> _Awaited:
        awaited = _Awaited(self.free.popleft(), tensor.is_floating_point())
        self._tensors[awaited.is_float][awaited.slot].copy_(tensor.detach().reshape(()), non_blocking=True)
        self.awaited.append(awaited)
        return awaited

    def collect(self) -> None:
        while self.awaited and self._arrays[0][self.awaited[0].slot] != _UNWRITTEN:
            awaited = self.awaited[0]
            awaited.value = self._arrays[awaited.is_float][awaited.slot].item()
            self._arrays[0][awaited.slot] = _UNWRITTEN
            self.free.append(self.awaited.popleft().slot)


class ReportQueue:
    """Past its backlog, it drops the oldest reports and counts them."""

    def __init__(self) -> None:
        self._new: deque[Report] = deque(maxlen=BACKLOG)
        self._held: deque[Report] = deque(maxlen=BACKLOG)  # taken by the sender, but the GPU is not there yet
        self._added = self._accounted = 0
        self._readback: _Readback | None = None

    def add(self, step: int | None, total: int | None, metrics: Mapping[Any, Any] | None) -> None:
        self._new.append((step, total, snapshot(metrics, self._plain_or_awaited)))
        self._added += 1

    def take(self) -> tuple[list[Report], int]:
        """The reports whose values are all known, in order, and how many were dropped before them."""
        added = self._added
        items = [self._new.popleft() for _ in range(len(self._new))]
        if self._readback:
            self._readback.collect()
            self._held += items
            items = []
            while self._held and None not in (known := _known(self._held[0][2])).values():
                items.append((*self._held.popleft()[:2], known))
        dropped = max(0, added - self._accounted - len(items) - len(self._held)) if items else 0
        self._accounted += len(items) + dropped
        return items, dropped

    def settle(self) -> None:
        """Gives the GPU time to reach the last reports, while the sending thread collects them."""
        deadline = time.monotonic() + SETTLE_SECONDS
        while self._readback and self._readback.awaited and time.monotonic() < deadline:
            time.sleep(0.01)

    def _plain_or_awaited(self, value: Any) -> Value | _Awaited:
        if not _is_number_on_a_gpu(value):
            return plain(value)
        self._readback = self._readback or _Readback()
        return self._readback.start(value) if self._readback.free else plain(value)


def _is_number_on_a_gpu(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return bool(
        torch
        and type(value) is torch.Tensor
        and value.is_cuda
        and value.numel() == 1
        and (value.is_floating_point() or value.dtype in (torch.int32, torch.int64))
        and not torch.cuda.is_current_stream_capturing()  # each replay of the graph would write the slot again
    )


def _known(metrics: dict[str, Any]) -> dict[str, Any]:
    return {name: value.value if type(value) is _Awaited else value for name, value in metrics.items()}
