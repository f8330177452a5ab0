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

from ..common import torch_private
from ..errors import DeviceError
from ..protocol.assignment import RankInfo
from ..task.rank_options import RankOptions
from .gpu_work import Span
from .stopwatch import Stopwatch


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

    timeout = timedelta(seconds=options.collective_timeout_seconds)
    if options.backend:
        backend = options.backend.replace("auto", "nccl" if info.gpus else "gloo")
        # A group that is bound to a device connects at once, but refuses tensors on any other.
        device = torch.device("cuda", info.local_rank) if len(info.gpus) == 1 and "nccl" in backend else None
        dist.init_process_group(backend, timeout=timeout, device_id=device)


def set_default_timeouts(seconds: float) -> None:
    """Sets the timeout of subgroups and device meshes that are given none. NCCL's own is 10 minutes."""
    for patch in torch_private.DEFAULT_TIMEOUTS:
        patch.apply(lambda _: timedelta(seconds=seconds))


def give_each_group_its_own_keys() -> None:
    """Prefixes each new group's keys in the store, or it would read the addresses of a destroyed group."""
    import torch.distributed as dist

    numbers = itertools.count()

    def rendezvous(from_environment: Any, url: str, **options: Any) -> Iterator[tuple[Any, int, int]]:
        for store, rank, world_size in from_environment(url, **options):
            yield dist.PrefixStore(f"group-{next(numbers)}", store), rank, world_size

    torch_private.RENDEZVOUS_HANDLERS.apply(lambda known: known | {"env": functools.partial(rendezvous, known["env"])})


def patch_ddp(stopwatch: Stopwatch) -> None:
    parallel = sys.modules["torch"].nn.parallel.DistributedDataParallel
    construct = parallel.__init__

    def make_reducer_in_backward_order(
        self: Any,
        make_reducer: Any,
        parameters: list[Any],
        sparse: list[bool],
        names: dict[int, str],
        static_graph: bool,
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
            torch_private.fix_bucket_layout(self)
        if (first := next((parameter for parameter in self.parameters() if parameter.requires_grad), None)) is not None:
            first.register_post_accumulate_grad_hook(functools.partial(time_ddp_gradients, stopwatch))

    torch_private.MAKE_REDUCER.apply(functools.partial(functools.partialmethod, make_reducer_in_backward_order))
    parallel.__init__ = construct_and_watch


def _needs_fixed_layout(ddp: Any, static_graph: bool) -> bool:
    """Returns whether DDP's buckets must keep one layout for a resume to be exact.

    DDP lays out its buckets anew after its first step, and so also after the first step of a resume.

    With three or more ranks, the layout decides how the sums of the gradients are rounded.
    """
    rebuilds = static_graph or not ddp.find_unused_parameters
    return bool(rebuilds and ddp.process_group.size() > 2)


def time_ddp_gradients(stopwatch: Stopwatch, parameter: Any) -> None:
    """Times the rest of a backward pass. It is a hook for the first parameter, whose gradient is as a rule the last."""
    if not _can_time(on_gpu=parameter.is_cuda):
        return
    later = torch_private.after_this_backward_pass
    end = functools.partial(stopwatch.add, "backward", Span(on_gpu=parameter.is_cuda))
    later(lambda: later(end))  # It is queued twice, to come after DDP's own callback.


def patch_fsdp(stopwatch: Stopwatch) -> None:
    """FSDP2 waits in each layer, in both passes. On a GPU, `unshard` only queues a collective."""
    is_timing = False

    def timed(patch: torch_private.Patch, method: Callable[..., Any]) -> Callable[..., Any]:
        ends_pass = patch is torch_private.FSDP_END_OF_PASS

        @functools.wraps(method)
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal is_timing
            on_gpu = (torch_private.device_of_fsdp_state(self) if ends_pass else self.device).type == "cuda"
            if is_timing or (on_gpu and patch is torch_private.FSDP_UNSHARD) or not _can_time(on_gpu=on_gpu):
                return method(self, *args, **kwargs)
            is_timing, span = True, Span(on_gpu=on_gpu)
            try:
                result = method(self, *args, **kwargs)
            finally:
                is_timing = False
            stopwatch.add("backward" if ends_pass else "waiting", span)
            return result

        return call

    for patch in (torch_private.FSDP_UNSHARD, *torch_private.FSDP_WAITS, torch_private.FSDP_END_OF_PASS):
        patch.apply(functools.partial(timed, patch))


def _can_time(*, on_gpu: bool) -> bool:
    torch = sys.modules["torch"]
    return not (torch.compiler.is_compiling() or (on_gpu and torch.cuda.is_current_stream_capturing()))
