"""Lets a rank's code use the flow's Ray, and gives it its shards of Ray Data's datasets."""

import functools
import json
import logging
import os
import pickle
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from ..protocol.assignment import RAY_VARIABLE, Assignment
from .importing import after_import
from .interpreter import has_instances

_FOR_A_DRIVER = ("namespace", "log_to_driver", "logging_level", "logging_format", "logging_config", "configure_logging")

passes = 0  # over any shard, in this process. No later attempt would get the same batches in them.
is_read_by_loop = False  # `loop.batches` is asking its loader for a batch.


def join_on_init(import_paths: Sequence[str]) -> None:
    """Makes `ray.init()`, and so Ray's first use, join the flow's Ray and not start a second one."""
    if RAY_VARIABLE not in os.environ:
        return
    flows_address, runtime_env = json.loads(os.environ.pop(RAY_VARIABLE))
    if "working_dir" not in runtime_env:
        runtime_env["env_vars"] = {"PYTHONPATH": os.pathsep.join(import_paths)} | runtime_env.get("env_vars", {})

    def patch() -> None:
        ray: Any = sys.modules["ray"]
        start = ray.init

        @functools.wraps(start)
        def init(address: str | None = None, **options: Any) -> Any:
            if address in (None, "auto", "local", flows_address) or ray.is_initialized():
                theirs = options.get("runtime_env") or {}
                variables = runtime_env.get("env_vars", {}) | theirs.get("env_vars", {})
                options = {name: options[name] for name in _FOR_A_DRIVER if name in options}
                options |= {
                    "runtime_env": {**theirs, **runtime_env, "env_vars": variables},
                    "ignore_reinit_error": True,
                }
                address, options = flows_address, {"logging_level": logging.WARNING} | options
            warnings.filterwarnings("ignore", "Tip: In future versions of Ray", FutureWarning)
            return _keeping_sigterm(lambda: start(address, **options))

        ray.init = init

    after_import("ray", patch)


def _keeping_sigterm(call: Callable[[], Any]) -> Any:
    """Makes a call and puts the SIGTERM handler back, since Ray's would end the rank without its last save."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        return call()
    finally:
        if signal.getsignal(signal.SIGTERM) is not handler:
            signal.signal(signal.SIGTERM, handler)


def open_shard(assignment: Assignment, number: int) -> Any:
    """Returns this rank's iterator over the dataset of that number. It can be unpickled only within Ray."""
    import ray

    if not ray.is_initialized():
        ray.init(log_to_driver=False)
    info = assignment.info
    shard = pickle.loads(assignment.attempt.shards[number][info.rank])
    shard.__class__ = _as_in_a_rank(shard.__class__, f"cuda:{info.local_rank}" if info.gpus else "cpu")
    return shard


@functools.cache
def _as_in_a_rank(iterator: Any, own_device: str) -> Any:
    if not hasattr(iterator, "_to_ref_bundle_iterator"):
        raise AttributeError("This release of Ray Data begins a pass otherwise. Upgrade prefect-gpusafe.")

    class Shard(iterator):  # type: ignore[misc]
        def iter_torch_batches(self, *, device: Any = "auto", **options: Any) -> Any:
            is_ours = device == "auto" and (own_device != "cpu" or not options.get("collate_fn"))
            return super().iter_torch_batches(device=own_device if is_ours else device, **options)

        def _to_ref_bundle_iterator(self, *args: Any, **kwargs: Any) -> Any:
            """Begins a pass.

            A training outside the loop gets equal shards, or a rank with one more batch would hang.
            """
            global passes
            passes += 1
            keeps = is_read_by_loop or not has_instances(sys.modules["torch"].optim.Optimizer)
            sys.modules["ray"].get(self._coord_actor.__ray_call__.remote(_set_remainder, keeps))
            return super()._to_ref_bundle_iterator(*args, **kwargs)

    return Shard


def _set_remainder(_coordinator: Any, keeps: bool) -> None:
    """Runs in the actor that splits the dataset. Ray drops the rows that do not divide evenly, unless it `keeps`."""
    _patched_splitter().keeps_remainder = keeps


@functools.cache
def _patched_splitter() -> Any:
    from ray.data._internal.execution.operators.output_splitter import OutputSplitter

    splitter: Any = OutputSplitter
    add, take_for_a_rank = splitter._add_input_inner, splitter._split_from_buffer
    if hasattr(splitter, "keeps_remainder"):  # The ranks' calls come on several threads.
        return splitter
    splitter.keeps_remainder, splitter.rows, splitter.ranks_served = False, 0, 0

    def add_and_count(self: Any, bundle: Any, *args: Any, **kwargs: Any) -> None:
        self.rows += bundle.num_rows() or 0
        add(self, bundle, *args, **kwargs)

    def take_one_more(self: Any, rows: int) -> Any:
        """Ray calls it once for each rank, when the last block has come."""
        self.ranks_served += 1
        gets_one = self.keeps_remainder and self.ranks_served <= self.rows % len(self._num_output)
        return take_for_a_rank(self, rows + gets_one)

    splitter._add_input_inner, splitter._split_from_buffer = add_and_count, take_one_more
    return splitter
