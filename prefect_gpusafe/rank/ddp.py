"""What every DistributedDataParallel in a rank gets: a fixed layout of its buckets, and a measure of its waiting."""

import functools
import sys
from typing import Any

from .stopwatch import Stopwatch
from .waiting import time_ddp_gradients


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
