"""Reads reported metrics and other small values off the GPU without making the training wait for it."""

import contextlib
import functools
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..common.metrics import Reduction, Share, Shares, Value, snapshot
from . import gpu_work
from .channel import REPORT_BACKLOG, Channel

POLL_SECONDS = 0.02


class _Pending(NamedTuple):
    values: dict[Any, Any]  # A pinned tensor stands in the place of each value that is on its way.
    events: list[Any]
    deliver: Callable[[dict[Any, Any]], None]


class Reporter:
    def __init__(self, channel: Channel, readbacks: "Readbacks") -> None:
        self._channel, self._readbacks, self._shares = channel, readbacks, Shares()

    def add(
        self, metrics: Mapping[Any, Any] | None, step: int | None, total: int | None, reduce: Reduction | None
    ) -> None:
        on_gpu = (
            {name: value for name, value in metrics.items() if _is_on_gpu(value) and value.numel() == 1}
            if hasattr(metrics, "items") and metrics
            else {}
        )
        values = snapshot({**metrics, **dict.fromkeys(on_gpu, 0.0)} if on_gpu and metrics else metrics)
        shown: dict[str, Any] = values if reduce is None else self._shares.of(values, reduce, step)
        if not (on_gpu or self._readbacks.any_pending):
            self._channel.report(step, total, shown)
        elif self._channel.connected:
            self._readbacks.when_on_host(on_gpu, functools.partial(self._deliver, step, total, shown))

    def _deliver(self, step: int | None, total: int | None, shown: dict[str, Any], on_host: dict[Any, Any]) -> None:
        arrived = {name: _filled(shown[name], value) for name, value in snapshot(on_host).items()}
        self._channel.report(step, total, shown | arrived)


class Readbacks:
    """Copies values off the GPU after the work that makes them, and delivers them in the order of asking."""

    def __init__(self) -> None:
        self._pending: deque[_Pending] = deque(maxlen=REPORT_BACKLOG)
        self._delivering = threading.Lock()
        self._wake, self._queued_at = threading.Event(), 0.0
        self._thread: threading.Thread | None = None

    @property
    def any_pending(self) -> bool:
        return bool(self._pending)

    def when_on_host(
        self, values: dict[Any, Any], deliver: Callable[[dict[Any, Any]], None], *, may_wait: bool = False
    ) -> None:
        """With `may_wait`, the thread delivers even values that are there, since a GPU may be idle until this ends."""
        on_gpu = {name: value for name, value in values.items() if _is_on_gpu(value)}
        if on_gpu or self._pending or (may_wait and self._thread):
            on_host, events = _start_copies(on_gpu) if on_gpu else ({}, [])
            self._queue(_Pending(values | on_host, events, deliver))
        else:
            deliver(values)

    def deliver_finished(self) -> None:
        with self._delivering:
            while self._pending and all(event.query() for event in self._pending[0].events):
                self._pending[0].deliver(self._pending[0].values)
                self._pending.popleft()

    def deliver_all(self) -> None:
        """Waits for the GPU to come to the last value."""
        for pending in self._pending.copy():
            for event in pending.events:
                event.synchronize()
        self.deliver_finished()

    def _queue(self, report: _Pending) -> None:
        with self._delivering:
            self._pending.append(report)
        self._queued_at = time.monotonic()
        self._wake.set()
        if not self._thread:
            gpu = gpu_work.local_gpus()[0]
            self._thread = threading.Thread(target=self._watch, args=(gpu,), name="gpusafe-reports", daemon=True)
            self._thread.start()

    def _watch(self, gpu: int) -> None:
        with contextlib.suppress(RuntimeError):  # The training gets CUDA's error too.
            gpu_work.set_up_thread(gpu)
            while self._wake.wait():
                self._wake.clear()
                while self._pending:
                    time.sleep(POLL_SECONDS)
                    # A value that has just come may mean a boundary, where the GPU waits for the training's thread.
                    time.sleep(max(0, self._queued_at + POLL_SECONDS - time.monotonic()))
                    self.deliver_finished()


def _is_on_gpu(value: Any) -> bool:
    if type(value) is float or not (torch := sys.modules.get("torch")):
        return False
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return bool(is_plain and value.is_cuda and not value.is_sparse)


def _start_copies(on_gpu: Mapping[Any, Any]) -> tuple[dict[Any, Any], list[Any]]:
    from .modes import default_modes

    cuda = sys.modules["torch"].cuda
    with default_modes():
        on_host = {name: value.detach().to("cpu", non_blocking=True) for name, value in on_gpu.items()}
    return on_host, [
        cuda.current_stream(device).record_event() for device in {tensor.device for tensor in on_gpu.values()}
    ]


def _filled(placeholder: Value | Share, value: Any) -> Value | Share:
    return placeholder._replace(value=value) if isinstance(placeholder, Share) else value
