"""What the user's code sees of its rank, under a launcher or in a plain Python run."""

import functools
import hashlib
import os
import secrets
import sys
import tempfile
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..checkpoints import Checkpoint
from ..common.host import SCRATCH_VARIABLE, process_scratch
from ..common.metrics import Reduction
from ..protocol.assignment import Assignment, Attempt, Job, RankInfo
from ..task.targets import ScriptTarget
from .adopting import copy_local_share
from .channel import Channel
from .context import RankContext
from .reports import Reporter

if TYPE_CHECKING:
    import torch

    from ..loop.loop import Loop


class Rank:
    """One process of a GPU task. Get it from `current_rank()`.

    Attributes:
        rank, local_rank, node_rank, world_size, local_world_size, num_nodes: As under torchrun.
        attempt: The number of this launch of the ranks, from 1.
        task_run_id, flow_run_id: Prefect's ids, the same in every attempt. None outside a task or a flow.
        training_id: The same for as long as the checkpoints are, also through flow retries and under one key.
    """

    def __init__(self, context: RankContext) -> None:
        job, info = context.assignment.job, context.assignment.info
        self.rank = info.rank
        self.local_rank = info.local_rank
        self.node_rank = info.node_rank
        self.local_world_size = info.local_world_size
        self.num_nodes = info.num_nodes
        self.world_size = context.world_size
        self.attempt = context.assignment.attempt.number
        self.task_run_id, self.flow_run_id = job.task_run_id, job.flow_run_id
        self.training_id = hashlib.sha256(os.fsencode(context.folder)).hexdigest()[:32]
        self._reports = Reporter(context.channel, context.readbacks)
        self._gpus, self._context, self._channel = info.gpus, context, context.channel

    def __repr__(self) -> str:
        return f"<rank {self.rank} of {self.world_size}, attempt {self.attempt}>"

    @property
    def device(self) -> "torch.device":
        """`cuda:LOCAL_RANK`, or `cpu`."""
        return self.devices[0]

    @property
    def devices(self) -> "list[torch.device]":
        """All of this rank's GPUs, `device` first."""
        import torch

        return [torch.device("cuda", ordinal) for ordinal, _ in self._gpus] or [torch.device("cpu")]

    def report(
        self,
        metrics: Mapping[str, Any] | None = None,
        *,
        step: int | None = None,
        total: int | None = None,
        reduce: Reduction | None = None,
    ) -> None:
        """Shows metrics and progress on the task run, and resets the stall clock. It waits for no rank and no GPU.

        Args:
            metrics: Numbers, one-element tensors or text, by name.
            step: By default, the step of the loop that is under way.
            total: The last step, for the progress bar.
            reduce: "mean", "sum", "min" or "max" combines the values that all ranks report for this step.
                Without it, the lowest rank's value is shown.

        Example:
            me.report({"loss": loss}, reduce="mean")
        """
        step = self._channel.step if step is None else int(step)
        self._reports.add(metrics, step, None if total is None else int(total), reduce)
        self._channel.profiler.note_step("report")
        if metrics and self._context.on_report:
            self._context.on_report(metrics)

    def should_stop(self) -> bool:
        """Returns whether to save and return, as the ranks were asked to stop. Call it equally often on all ranks."""
        return self._channel.should_stop()

    def resumable(self, /, **state: Any) -> "AbstractContextManager[Loop]":
        """Yields a loop that keeps this state. Each value is a tensor, or has `state_dict` and `load_state_dict`.

        Entering restores them. The loop also keeps the variables of the code within the block. Leaving without an
        error saves a last checkpoint. All ranks call it.

        Example:
            with me.resumable(model=model, optimizer=optimizer) as loop:
                for epoch in loop.epochs(10):
                    for x, y in loop.batches(dataset, batch_size=256):
                        ...
        """
        from ..loop.loop import resumable

        return resumable(state, self._context)

    def latest_checkpoint(self) -> Checkpoint | None:
        """Returns the checkpoint that this attempt resumes from, or the one that this rank has saved since."""
        return self._context.known.latest

    def save_checkpoint(
        self, step: int, sharded: bool = False, metrics: Mapping[str, Any] | None = None
    ) -> AbstractContextManager[Path]:
        """Yields an empty folder. Its files become a checkpoint if the block ends without an error.

        Only rank 0's folder counts, and other ranks may skip the call. With `sharded`, all ranks call
        it, and their files are merged.
        """
        return self._context.saver.save(step, bool(sharded), metrics)

    def commit_after(self, future: Any) -> None:
        """Commits the save when the future is done, and lets the training go on meanwhile.

        Call it within `save_checkpoint`.

        It takes what `torch.distributed.checkpoint.async_save` returns, or any other future.
        """
        self._context.saver.commit_after(future)

    def adopt_checkpoint(
        self, step: int, source: str | os.PathLike[str], metrics: Mapping[str, Any] | None = None
    ) -> None:
        """Copies a folder or a file that a framework has written into a checkpoint, with all ranks' files.

        Every rank calls it once it has written its own, and it waits for the others.
        """
        with self.save_checkpoint(step, sharded=True, metrics=metrics) as folder:
            copy_local_share(Path(source), folder, self._context)


launched: Rank | None = None


def current_rank() -> Rank:
    """Returns this process's rank. Outside a GPU task, that is a single rank with checkpoints in a temporary folder.

    Example:
        me = current_rank()
        model = DistributedDataParallel(Net().to(me.device))
    """
    if not launched:
        is_torchruns = os.environ.get("TORCHELASTIC_ERROR_FILE") and SCRATCH_VARIABLE not in os.environ
        return _under_torchrun() if is_torchruns else _standalone()
    launched._channel.take_sigterm()
    return launched


def context_of(me: Rank) -> RankContext:
    """Returns a rank's internals, for the integrations."""
    return me._context


@functools.cache
def _under_torchrun() -> Rank:
    """Makes the rank of a process that torchrun has started.

    The node's ranks derive one folder and token without talking, since not all may call this.
    """
    of_attempt = Path(os.environ["TORCHELASTIC_ERROR_FILE"]).parent.parent
    if not of_attempt.name.startswith("attempt_"):  # Torchrun keeps no logs.
        return _standalone()
    (folder := of_attempt / "checkpoints").mkdir(exist_ok=True)
    return _standalone(str(folder), hashlib.sha256(os.fsencode(folder)).hexdigest()[:12])


def _standalone(folder: str | None = None, token: str | None = None) -> Rank:
    # A new one for every call, so that one unit test does not resume from another's checkpoints.
    import torch
    import torch.distributed as dist

    def number(name: str, default: int) -> int:
        return int(os.environ.get(name, default))

    local_rank, on_gpu = number("LOCAL_RANK", 0), torch.cuda.is_available()
    # Where RANK is set, torchrun started this process or a rank spawned it, and the group is not ours.
    if "RANK" not in os.environ and not dist.is_initialized():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("nccl" if on_gpu else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    info = RankInfo(
        rank=number("RANK", 0),
        local_rank=local_rank,
        node_rank=number("GROUP_RANK", 0),
        local_world_size=number("LOCAL_WORLD_SIZE", 1),
        num_nodes=number("GROUP_WORLD_SIZE", 1),
        world_size=number("WORLD_SIZE", 1),
        gpus=((local_rank, ""),) if on_gpu else (),
    )
    folder, token = folder or tempfile.mkdtemp(dir=process_scratch()), token or secrets.token_hex(6)
    job = Job(target=ScriptTarget(file=sys.argv[0]), call_id=token, checkpoint_folder=folder)
    return Rank(RankContext(Assignment(job, Attempt(token=token), info, Path(folder)), Channel(info.rank, None)))
