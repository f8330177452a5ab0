"""Times how long a rank waits for the others under DDP and FSDP2. The slowest rank waits least."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from .gpu_work import Span
from .stopwatch import Stopwatch

# The methods of torch in which a rank can wait for a collective. On a GPU, `unshard` only queues one.
_FSDP_WAITS = (
    ("_fsdp_param_group", "FSDPParamGroup", ("unshard", "wait_for_unshard", "post_backward")),
    ("_fsdp_state", "FSDPState", ("_root_post_backward_final_callback",)),
)


def time_ddp_gradients(stopwatch: Stopwatch, parameter: Any) -> None:
    """A hook for the first parameter, whose gradient is as a rule the last. It times the rest of the backward pass."""
    if not _can_time(on_gpu=parameter.is_cuda):
        return
    engine = sys.modules["torch"].autograd.Variable._execution_engine
    end = functools.partial(stopwatch.add, "backward", Span(on_gpu=parameter.is_cuda))
    engine.queue_callback(lambda: engine.queue_callback(end))  # It is queued twice, to come after DDP's own callback.


def patch_fsdp(stopwatch: Stopwatch) -> None:
    """FSDP2 waits in each layer, in both passes. A method that a release of torch lacks goes untimed."""
    is_timing = False

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        ends_pass = method.__name__ == "_root_post_backward_final_callback"

        @functools.wraps(method)
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal is_timing
            on_gpu = (self._device if ends_pass else self.device).type == "cuda"
            if is_timing or (on_gpu and method.__name__ == "unshard") or not _can_time(on_gpu=on_gpu):
                return method(self, *args, **kwargs)
            is_timing, span = True, Span(on_gpu=on_gpu)
            try:
                result = method(self, *args, **kwargs)
            finally:
                is_timing = False
            stopwatch.add("backward" if ends_pass else "waiting", span)
            return result

        return call

    for module, class_name, names in _FSDP_WAITS:
        owner = getattr(sys.modules.get(f"torch.distributed.fsdp._fully_shard.{module}"), class_name, None)
        for name in filter(functools.partial(hasattr, owner), names):
            setattr(owner, name, timed(getattr(owner, name)))


def _can_time(*, on_gpu: bool) -> bool:
    torch = sys.modules["torch"]
    return not (torch.compiler.is_compiling() or (on_gpu and torch.cuda.is_current_stream_capturing()))
