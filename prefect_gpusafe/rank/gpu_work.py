"""The work that a rank has queued on its GPUs, which may lag far behind the host: waiting for it, and timing it.

That includes its collectives. Nothing here imports torch or starts CUDA, since a script must be free to do both in its
own time.
"""

import contextlib
import ctypes
import functools
import json
import sys
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from ..common import torch_private
from ..protocol.messages import Collectives

PENDING_SPANS = 1024  # At most this many spans wait for the GPU. The host is never that many steps ahead.
STREAMS_PER_POOL = 32
RELAXED_CAPTURE_MODE = 2

granted: tuple[int, ...] = ()  # The ordinals of this rank's GPUs, which the bootstrap sets.

LAST_COLLECTIVES = 12
# There is no group yet or any more, torch is still being imported, or this backend or build cannot tell.
_UNAVAILABLE = (KeyError, AttributeError, RuntimeError, TypeError, torch_private.Moved)


def local_gpus() -> list[int]:
    """Returns the ordinals of the granted GPUs, or of one that the code has chosen instead.

    The list is empty until CUDA has started.
    """
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if not (cuda and cuda.is_initialized()):
        return []
    current = cuda.current_device()
    return list(granted) if current in granted else [current]


def _gpus_in_use() -> list[int]:
    """Returns this rank's GPUs that have a context. A call for any other would make one, which takes memory."""
    return [gpu for gpu in local_gpus() if torch_private.has_context(gpu)]


def first_gpu() -> int | None:
    return next(iter(_gpus_in_use()), None)


def finish() -> None:
    """Waits for all streams of this rank's GPUs, and raises if their results cannot be trusted.

    It comes before anything is saved or returned. An aborted collective frees its stream without an error, so the
    kernels after it run on data that was never reduced.
    """
    for gpu in _gpus_in_use():
        sys.modules["torch"].cuda.synchronize(gpu)
    raise_if_aborted()


def raise_if_aborted() -> None:
    if failed := failed_groups():
        raise RuntimeError(
            f"An NCCL communicator was aborted after a timeout or an error (process group {', '.join(failed)}). "
            "What this rank has computed since then may be wrong, so it is neither saved nor returned."
        )


def order_after_other_streams() -> None:
    """Makes the current stream of each GPU wait for all of torch's other streams there. The host does not wait."""
    for gpu in _gpus_in_use():
        for stream in [stream for stream in _all_streams(gpu) if not stream.query()]:
            if stream != (current := sys.modules["torch"].cuda.current_stream(gpu)):
                current.wait_stream(stream)


@functools.cache
def _all_streams(gpu: int) -> set[Any]:
    """Collects all of torch's streams on a GPU, by drawing each priority's whole pool."""
    cuda = sys.modules["torch"].cuda
    least, greatest = cuda.Stream.priority_range()
    pooled = {cuda.Stream(gpu, priority) for priority in range(greatest, least + 1) for _ in range(STREAMS_PER_POOL)}
    return pooled | {cuda.default_stream(gpu)}


def set_up_thread(gpu: int | None) -> None:
    """Prepares a thread of this package for CUDA.

    Otherwise it would start on GPU 0, and its calls would break the capture of a CUDA graph.
    """
    if gpu is not None:
        torch = sys.modules["torch"]
        torch.cuda.set_device(gpu)
        mode = ctypes.byref(ctypes.c_int(RELAXED_CAPTURE_MODE))
        if torch.version.hip:  # Torch brings its own copy of HIP, which a look-up through its library finds.
            ctypes.CDLL(torch_private.native_library()).hipThreadExchangeStreamCaptureMode(mode)
        elif torch.version.cuda:
            ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(mode)


def is_capturing() -> bool:
    return bool(_gpus_in_use()) and bool(sys.modules["torch"].cuda.is_current_stream_capturing())


def can_time() -> bool:
    """Returns whether an event may be recorded on the current stream."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    is_in_use = cuda and cuda.is_initialized() and torch_private.has_context(cuda.current_device())
    return bool(cuda and is_in_use and not cuda.is_current_stream_capturing())


def is_busy() -> bool:
    """Returns whether the current stream has work left."""
    return can_time() and not _current_stream().query()


def _current_stream() -> Any:
    """Without the device's ordinal, torch takes three times as long to find it."""
    cuda = sys.modules["torch"].cuda
    return cuda.current_stream(cuda.current_device())


class Span:
    """A stretch of time that begins now, on the host's clock or on that of the current stream."""

    def __init__(self, *, on_gpu: bool, after: "Span | None" = None) -> None:
        """It begins at the end of `after`, if that is on the same clock. This spares the GPU an event."""
        self._stream: Any = _current_stream() if on_gpu else None
        self._began: Any = after._ended if after and after._stream == self._stream else self._now()
        self._ended: Any = self._began

    def end(self) -> "Span":
        self._ended = self._now()
        return self

    def seconds(self) -> float | None:
        """Returns the span's length, or None until the GPU has come to its end. It never waits."""
        if self._stream is None:
            return float(self._ended - self._began)
        return self._began.elapsed_time(self._ended) / 1000 if self._ended.query() else None

    def _now(self) -> Any:
        if self._stream is None:
            return time.perf_counter()
        return self._stream.record_event(sys.modules["torch"].cuda.Event(enable_timing=True))


class PendingSpans:
    """Spans that have ended on the host, until the GPU has finished them too."""

    def __init__(self) -> None:
        self._spans: deque[tuple[str, Span]] = deque(maxlen=PENDING_SPANS)

    def add(self, label: str, span: Span) -> None:
        self._spans.append((label, span.end()))

    def take_finished(self) -> Iterator[tuple[str, float]]:
        while self._spans and (seconds := self._spans[0][1].seconds()) is not None:
            yield self._spans.popleft()[0], seconds


def count_collectives() -> dict[str, Collectives] | None:
    """Counts the collectives of every group. It asks the GPU nothing, so it answers while that hangs."""
    counts, backends = {}, []
    with contextlib.suppress(*_UNAVAILABLE):
        backends = torch_private.backends()
    statuses = {
        kind: _recorded(kind, entries=False).get("pg_status", {})
        for kind in {backend.name() for _, backend in backends if _is_nccl(backend)}
    }
    for name, backend in backends:
        with contextlib.suppress(*_UNAVAILABLE):
            kind, launched = backend.name(), torch_private.collectives_launched(backend)
            by_group = statuses.get(kind, {})
            # Torch 2.16 does not say which status is a group's. The sum of all still shows that the GPU goes on.
            own = [by_group.get(str(backend.uid), {})] if hasattr(backend, "uid") else by_group.values()
            started, finished = (
                sum(max(0, int(status.get(f"last_{verb}_collective", 0))) for status in own)
                for verb in ("started", "completed")
            )
            counts[f"{kind} {name}"] = Collectives(launched, started, finished)
    return counts or None


def _is_nccl(backend: Any) -> bool:
    """Returns whether a backend is NCCL, which is named "nccl2" from torch 2.16 on."""
    return bool(backend.name().startswith("nccl"))


def failed_groups() -> list[str]:
    """Returns the names of the NCCL groups in which the watchdog has seen a timeout or an error."""
    backends = []
    with contextlib.suppress(RuntimeError):  # A group is being destroyed.
        backends = torch_private.backends()
    return [name for name, backend in backends if _is_nccl(backend) and backend.get_error().value]


def flight_record() -> str:
    """Returns the last collectives, as text."""
    lines = [
        f"  group {entry['process_group'][0]}, number {entry['collective_seq_id']}: {entry['profiling_name']} of "
        f"{str(entry['input_sizes'])[:80]}, {'done' if entry['retired'] else entry['state']}"
        for kind in ("gloo", "nccl", "nccl2")
        for entry in _recorded(kind, entries=True).get("entries", [])[-LAST_COLLECTIVES:]
    ]
    return "\n".join(["The flight recorder's last collectives:", *lines]) if lines else ""


def _recorded(kind: str, *, entries: bool) -> dict[str, Any]:
    with contextlib.suppress(*_UNAVAILABLE):
        return (
            dict(json.loads(torch_private.flight_recorder(kind, entries))) if "torch.distributed" in sys.modules else {}
        )
    return {}
