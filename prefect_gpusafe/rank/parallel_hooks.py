"""What DDP and FSDP2 get in every rank: a measure of how long they wait, and for DDP a fixed layout of buckets."""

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


def patch_ddp(stopwatch: Stopwatch) -> None:
    parallel = sys.modules["torch"].nn.parallel.DistributedDataParallel
    construct, make_reducer = parallel.__init__, parallel._ddp_init_helper

    @functools.wraps(make_reducer)
    def make_reducer_in_backward_order(
        self: Any, parameters: list[Any], sparse: list[bool], names: dict[int, str], static_graph: bool
    ) -> None:
        """The fixed layout follows this list. Buckets are reduced in order, so the last layers must come first.

        Otherwise no reduction could overlap the backward pass. On CPU the order is that of released checkpoints.
        """
        if _needs_fixed_layout(self, static_graph) and self.device_type != "cpu":
            names = {len(parameters) - 1 - index: name for index, name in names.items()}
            parameters, sparse = parameters[::-1], sparse[::-1]
        make_reducer(self, parameters, sparse, names, static_graph)

    @functools.wraps(construct)
    def construct_and_watch(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        if hasattr(self, "reducer") and _needs_fixed_layout(self, self.static_graph):
            self.reducer._push_all_rebuilt_params()
            self._has_rebuilt_buckets = self.reducer._rebuild_buckets()
        if (first := next((one for one in self.parameters() if one.requires_grad), None)) is not None:
            first.register_post_accumulate_grad_hook(functools.partial(time_ddp_gradients, stopwatch))

    parallel.__init__, parallel._ddp_init_helper = construct_and_watch, make_reducer_in_backward_order


def _needs_fixed_layout(ddp: Any, static_graph: bool) -> bool:
    """DDP lays out its buckets anew after its first step, and so also after the first step of a resume.

    With three or more ranks, the layout decides how the sums of the gradients are rounded.
    """
    rebuilds = static_graph or not ddp.find_unused_parameters
    return bool(rebuilds and ddp.process_group.size() > 2)


def time_ddp_gradients(stopwatch: Stopwatch, parameter: Any) -> None:
    """Times the rest of a backward pass. It is a hook for the first parameter, whose gradient is as a rule the last."""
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
