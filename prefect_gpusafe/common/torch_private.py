"""Every name that torch does not promise. Where a release has moved one, using it raises `Moved`.

Importing this module does not import torch, since a script must be free to do that in its own time.
"""

import functools
import importlib
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..errors import GPUSafeError


class Moved(GPUSafeError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"Torch {sys.modules['torch'].__version__} has moved or dropped `{name}`, on which this release of "
            "prefect-gpusafe relies. Upgrade prefect-gpusafe, or install an earlier torch."
        )


@functools.cache
def _attribute(name: str) -> Callable[[Any], Any]:
    """Returns a function that reads this attribute of its argument."""
    read = operator.attrgetter(name)

    def checked(owner: Any) -> Any:
        try:
            return read(owner)
        except AttributeError:
            raise Moved(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}") from None

    return checked


def _find(module: str, name: str) -> Any:
    try:
        return _attribute(name)(sys.modules.get(module) or importlib.import_module(module))
    except ModuleNotFoundError:
        raise Moved(module) from None


def _function(module: str, name: str) -> Callable[..., Any]:
    return lambda *args: _find(module, name)(*args)


class Patch(NamedTuple):
    """Something of torch's that this package replaces."""

    module: str
    name: str
    user: str | None = None  # the module whose functions use it, if that is another

    def find(self) -> Any:
        return _find(self.module, self.name)

    def apply(self, replace: Callable[[Any], Any]) -> Callable[[], None]:
        """`replace` gets the original. Returns a function that puts that back.

        A replacement takes hold only if torch still looks the name up when it needs it, which its code shows.
        """
        original, (path, _, last) = self.find(), self.name.rpartition(".")
        if last not in _names_used_in(self.user or self.module):
            raise Moved(f"{self.module}.{self.name}")
        owner = _find(self.module, path) if path else sys.modules[self.module]
        setattr(owner, last, replace(original))
        return functools.partial(setattr, owner, last, original)


@functools.cache
def _names_used_in(module: str) -> frozenset[str]:
    """It reads the module's file, since another library may have wrapped the functions that are loaded."""

    def names(code: types.CodeType) -> Iterator[str]:
        yield from code.co_names if code.co_flags & inspect.CO_OPTIMIZED else ()
        for inner in code.co_consts:
            yield from names(inner) if isinstance(inner, types.CodeType) else ()

    return frozenset(names(_find(module, "__loader__").get_code(module)))


# Devices
has_context = _function("torch._C", "_cuda_hasPrimaryContext")
when_cuda_starts = _function("torch.cuda", "_lazy_call")
count_nvidia_gpus = _function("torch.cuda", "_device_count_nvml")
count_amd_gpus = _function("torch.cuda", "_device_count_amdsmi")
START_CUDA = Patch("torch.cuda", "_lazy_init")


def replace_count_through_cuda(replace: Callable[[str], Any]) -> None:
    """`replace` gets the function's name. A CPU build lacks the function, and gets it all the same."""
    sys.modules["torch._C"]._cuda_getDeviceCount = replace("torch._C._cuda_getDeviceCount()")  # type: ignore[attr-defined]


def native_library() -> str:
    return str(_find("torch._C", "__file__"))


# Tensors and modes
version_of = _attribute("_version")  # It counts the changes in place.
base_of = _attribute("_base")  # what a tensor is a view of, or None
shard_of = _attribute("_local_tensor")  # of a DTensor
untyped = _attribute("_untyped_storage")
without_subclasses = _function("torch._C", "DisableTorchFunctionSubclass")
count_function_modes = _function("torch._C", "_len_torch_function_stack")
pop_function_mode = _function("torch._C", "_pop_torch_function_stack")
push_function_mode = _function("torch._C", "_push_on_torch_function_stack")
count_dispatch_modes = _function("torch._C", "_len_torch_dispatch_stack")
without_dispatch_modes = _function("torch.utils._python_dispatch", "_disable_current_modes")
default_device = _function("torch._C", "_get_default_device")
norms = _function("torch", "_foreach_norm")
map_only = _function("torch.utils._pytree", "tree_map_only")
is_profiling = _function("torch.autograd", "_profiler_enabled")
after_this_backward_pass = _function("torch.autograd", "Variable._execution_engine.queue_callback")
BACKWARD = Patch("torch.autograd", "backward", "torch._tensor")
COMPILER = "torch._dynamo"  # Every optimizer imports it, which takes seconds.

# Modules, optimizers and schedulers. Stored records of variables have the tables' names.
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
HOOK_TABLES = {"_forward_pre_hooks": "register_forward_pre_hook", "_forward_hooks": "register_forward_hook"}
WRAPPED_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
parameters_of, buffers_of, children_of = map(_attribute, (PARAMETERS, BUFFERS, CHILDREN))
transient_buffers_of = _attribute("_non_persistent_buffers_set")
weights_of_rnn = _attribute("_flat_weights")
steps_within_ddp = _attribute("_overlap_with_ddp")  # of a ZeroRedundancyOptimizer
_inner_schedulers = _attribute("_schedulers")


def inner_schedulers(scheduler: Any) -> list[Any]:
    kinds = sys.modules["torch"].optim.lr_scheduler
    is_composite = isinstance(scheduler, kinds.SequentialLR | kinds.ChainedScheduler)
    return list(_inner_schedulers(scheduler) if is_composite else getattr(scheduler, "_schedulers", ()))


def was_constructed(optimizer: Any) -> bool:
    """A wrapper such as Fabric's is an Optimizer whose constructor has never run."""
    return hasattr(optimizer, "_optimizer_load_state_dict_pre_hooks")


def has_global_step_hooks() -> bool:
    return bool(_find("torch.optim.optimizer", "_global_optimizer_post_hooks"))


# DataLoaders and their iterators
ITERATOR, MAKE_ITERATOR = "_iterator", "_get_iterator"
iterator_maker_of = _attribute(MAKE_ITERATOR)  # of a loader or of its class
iterator_of = _attribute(ITERATOR)  # the one that has the persistent workers, or None
requests_of = _attribute("_index_sampler")  # of a loader or of its iterator
collates = _attribute("_auto_collation")
dataset_of, workers_of, batches_yielded = map(_attribute, ("_dataset", "_num_workers", "_num_yielded"))
WORKER_LOOP = Patch("torch.utils.data._utils.worker", "_worker_loop", "torch.utils.data.dataloader")
WORKER_HANDLERS = Patch("torch.utils.data._utils.signal_handling", "_set_worker_signal_handlers", WORKER_LOOP.module)


def is_loader_iterator(value: Any) -> bool:
    return isinstance(value, _find("torch.utils.data.dataloader", "_BaseDataLoaderIter"))


def stream_has_ended(iterator: Any) -> bool:
    return bool(_attribute("_shutdown" if workers_of(iterator) else "_dataset_fetcher.ended")(iterator))


def start_workers(loader: Any) -> None:
    loader._iterator = iterator_maker_of(loader)()


def give_requests(iterator: Any, sampler: Any) -> None:
    requests_of(iterator)
    iterator._index_sampler = sampler


# Process groups, DDP and FSDP2
_C10D, _FSDP = "torch.distributed.distributed_c10d", "torch.distributed.fsdp._fully_shard"
DEFAULT_TIMEOUTS = Patch(_C10D, "default_pg_timeout"), Patch(_C10D, "default_pg_nccl_timeout")
RENDEZVOUS_HANDLERS = Patch("torch.distributed.rendezvous", "_rendezvous_handlers")
CREATE_STORE = Patch("torch.distributed.rendezvous", "_create_c10d_store")
MAKE_REDUCER = Patch("torch.nn.parallel.distributed", "DistributedDataParallel._ddp_init_helper")
# The methods in which FSDP2 can wait for a collective.
FSDP_UNSHARD = Patch(f"{_FSDP}._fsdp_param_group", "FSDPParamGroup.unshard")
FSDP_WAITS = tuple(
    FSDP_UNSHARD._replace(name=f"FSDPParamGroup.{name}") for name in ("wait_for_unshard", "post_backward")
)
FSDP_END_OF_PASS = Patch(f"{_FSDP}._fsdp_state", "FSDPState._root_post_backward_final_callback")
device_of_fsdp_state = _attribute("_device")


def flight_recorder(backend: str, with_entries: bool) -> str:
    """Returns JSON. A release that has no recorder for that backend raises TypeError."""
    dump = _find("torch._C", f"_distributed_c10d._dump_{'nccl' if backend == 'nccl' else 'fr'}_trace_json")
    return dump(with_entries, False, *([] if backend in ("gloo", "nccl") else [backend]))  # type: ignore[no-any-return]


def collectives_launched(backend: Any) -> int:
    return int(_attribute("_get_sequence_number_for_group")(backend)())


def backends() -> list[tuple[str, Any]]:
    """Lists each backend of each process group, with the group's name."""
    groups = list(_find(_C10D, "_world.pg_names").items()) if _C10D in sys.modules else []
    devices, backend = _attribute("_device_types"), _attribute("_get_backend")
    return [(name, backend(group)(device)) for group, name in groups for device in devices(group)]


def fix_bucket_layout(ddp: Any) -> None:
    """Lays DDP's buckets out now, in the order of its parameters, and for good."""
    _attribute("_push_all_rebuilt_params")(ddp.reducer)()
    ddp._has_rebuilt_buckets = _attribute("_rebuild_buckets")(ddp.reducer)()
