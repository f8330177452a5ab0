"""Measures how long a rank waits for the others' gradients under DDP. The slowest rank waits least."""

import functools
import sys
import time
from collections import deque
from typing import Any

from .stopwatch import Stopwatch

PENDING_PASSES = 64  # that the GPU has not finished


def measure_waiting(stopwatch: Stopwatch) -> None:
    """From the last gradient of a backward pass to its end. That is, as a rule, the first parameter's."""
    torch = sys.modules["torch"]
    parallel, engine = torch.nn.parallel.DistributedDataParallel, torch.autograd.Variable._execution_engine
    pending: deque[tuple[Any, Any]] = deque(maxlen=PENDING_PASSES)
    construct = parallel.__init__

    def mark(on_gpu: bool) -> Any:
        """On a GPU, the waiting is its stream's, and is read off later."""
        if not on_gpu:
            return time.perf_counter()
        (event := torch.cuda.Event(enable_timing=True)).record()
        return event

    def end(began: Any, on_gpu: bool) -> None:
        pending.append((began, mark(on_gpu)))
        while pending and (isinstance(pending[0][1], float) or pending[0][1].query()):
            first, last = pending.popleft()
            stopwatch.waiting += last - first if isinstance(last, float) else first.elapsed_time(last) / 1000
            stopwatch.backward_passes += 1

    def last_gradient(parameter: Any) -> None:
        if not (torch.compiler.is_compiling() or (parameter.is_cuda and torch.cuda.is_current_stream_capturing())):
            ending = functools.partial(end, mark(parameter.is_cuda), parameter.is_cuda)
            engine.queue_callback(lambda: engine.queue_callback(ending))  # twice, to come after DDP's own

    @functools.wraps(construct)
    def construct_and_watch(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        if (first := next((one for one in self.parameters() if one.requires_grad), None)) is not None:
            first.register_post_accumulate_grad_hook(last_gradient)

    parallel.__init__ = construct_and_watch
