"""Makes DDP on CPU add up its gradients in the same order before and after a resume.

DDP lays out its buckets anew after its first step. With three or more ranks, the layout decides how sums are rounded.
"""

import gc

from torch.nn.parallel import DistributedDataParallel


def fix_bucket_layout() -> None:
    """Collective. It also reaches a wrapper that the loop was not given."""
    for module in gc.get_objects():
        if (
            issubclass(type(module), DistributedDataParallel)
            and hasattr(module, "reducer")
            and module.device_type == "cpu"
        ):
            module.reducer._push_all_rebuilt_params()
