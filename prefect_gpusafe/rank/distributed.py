"""Prepares a rank for distributed training: it proves and sets its device, and joins the process group.

It also gives DDP and FSDP2 a measure of how long they wait, and DDP a fixed layout of its buckets.
"""

import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

from ..errors import DeviceError
from ..protocol.assignment import RankInfo, RankOptions
from .gpu_work import Span
from .stopwatch import Stopwatch

# The methods of torch in which a rank can wait for a collective. On a GPU, `unshard` only queues one.
_FSDP_WAITS = (
    ("_fsdp_param_group", "FSDPParamGroup", ("unshard", "wait_for_unshard", "post_backward")),
    ("_fsdp_state", "FSDPState", ("_root_post_backward_final_callback",)),
)


def require_gpu_build() -> None:
    import torch

    if not torch.backends.cuda.is_built():
        raise DeviceError(
            f"The task asks for GPUs, but torch {torch.__version__} is a CPU build. "
            "Install a CUDA or ROCm build on that node, or pass gpus_per_worker=0."
        )


def verify_device(info: RankInfo, share: float, *, select: bool) -> None:
    """Proves by UUID that the rank's GPUs are those that Ray granted, and selects the first.

    Without `select`, the choice among the proved devices is left to the user's script.
    """
    import torch

    mask = f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES')}"
    try:
        for ordinal, granted in info.gpus:  # This comes before set_device, which would make a context on a wrong GPU.
            found = f"GPU-{torch.cuda.get_device_properties(ordinal).uuid}"
            if found != granted:
                raise DeviceError(
                    f"Ray granted {granted}, but cuda:{ordinal} is {found} ({mask}). The script, or something "
                    "such as sitecustomize, changes the mask or CUDA_DEVICE_ORDER. Remove that."
                )
        if select:
            torch.cuda.set_device(info.local_rank)
        if share < 1:
            torch.cuda.set_per_process_memory_fraction(share, info.local_rank)
    except (RuntimeError, AssertionError) as error:
        remedy = "Leave that mask as the task sets it, and run `prefect-gpusafe doctor` to check the driver."
        if "system not yet initialized" in str(error):
            remedy = "Fabric Manager is missing or not ready. Check `systemctl status nvidia-fabricmanager`."
        raise DeviceError(
            f"Torch {torch.__version__} cannot use {info.gpus[0][1]} ({mask}): {error}\n{remedy}", retryable=True
        ) from error


def join_group(options: RankOptions, info: RankInfo) -> None:
    import torch
    import torch.distributed as dist

    _give_each_group_its_own_keys()
    timeout = timedelta(seconds=options.collective_timeout_seconds)
    # What a subgroup or a device mesh gets, unless it is given a timeout. NCCL's own is 10 minutes.
    vars(dist.distributed_c10d).update(default_pg_timeout=timeout, default_pg_nccl_timeout=timeout)
    if options.backend:
        backend = options.backend.replace("auto", "nccl" if info.gpus else "gloo")
        # A group that is bound to a device connects at once, but refuses tensors on any other.
        device = torch.device("cuda", info.local_rank) if len(info.gpus) == 1 and "nccl" in backend else None
        dist.init_process_group(backend, timeout=timeout, device_id=device)


def _give_each_group_its_own_keys() -> None:
    """The store outlives a destroyed group, so the next one would read the addresses of the last."""
    import torch.distributed as dist

    handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers
    from_environment, numbers = handlers["env"], itertools.count()

    def rendezvous(url: str, **options: Any) -> Iterator[tuple[Any, int, int]]:
        for store, rank, world_size in from_environment(url, **options):
            yield dist.PrefixStore(f"group-{next(numbers)}", store), rank, world_size

    handlers["env"] = rendezvous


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
