"""Turns a task's options into what the cluster, the nodes and the ranks are asked for."""

import os
import shlex
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

from ..checkpoints import rank_output, resume_plan, storage
from ..checkpoints.manager import CheckpointManager
from ..common.host import KnownFolder
from ..common.torch_private import COMPILER
from ..protocol.assignment import SCRIPT_FOLDER, Job, Launch
from ..protocol.step_digests import RehearsalPlan
from ..task.options import TaskOptions
from .resources import ResourceRequest


@dataclass(frozen=True)
class KeptOutput:
    """Says where the ranks' whole output goes."""

    root: str  # the storage's path or URL
    storage_name: str  # by which the command line finds that, with its credentials


@dataclass(frozen=True)
class Training:
    """One call of a GPU task: the job for its ranks, and what only the controller needs."""

    job: Job
    options: TaskOptions
    pack_arguments: Callable[[], bytes]
    retries: int = 0
    secrets: tuple[str, ...] = field(default=(), repr=False)  # those within the arguments
    uses: tuple[str, ...] = ()  # the modules that the target's file needs, and that are safe to preload
    borrows_cpus: bool = False  # It reserves none: an ordinary task holds some for it, or a dataset needs them.
    rehearsal: Callable[[], RehearsalPlan] | None = None  # It gives the plan for each attempt in turn.
    output: KeptOutput | None = None
    project: KnownFolder | None = None  # the folder that Ray has shipped a copy of
    env: dict[str, str] = field(default_factory=dict, repr=False)  # The task's own `env` wins over it.
    prefect_context: Callable[[], str] = str
    # It takes the id of each rank's node, and holds the shards of the datasets among the arguments for one attempt.
    shards: Callable[[Sequence[str]], AbstractContextManager[Sequence[Sequence[bytes]]]] = lambda _: nullcontext(())

    @property
    def run_id(self) -> str:
        assert self.job.task_run_id
        return self.job.task_run_id

    def request(self, gpus: float) -> ResourceRequest:
        """`gpus` is gpus_per_worker, with "auto" resolved."""
        options = self.options
        default_cpus = 0.0 if gpus else 1.0
        cpus = default_cpus if options.cpus_per_worker is None else options.cpus_per_worker
        cpus = 0.0 if self.borrows_cpus else cpus  # Such tasks could otherwise hold all CPUs, and wait for ever.
        return ResourceRequest(
            options.most_workers,
            options.workers_per_node,
            gpus,
            cpus,
            options.resources,
            options.accelerator_type,
            options.least_workers if options.least_workers < options.most_workers else None,
        )

    @property
    def call_id(self) -> str:
        return self.job.call_id or self.run_id

    def launch(self, checkpoints: CheckpointManager) -> Launch:
        options = self.options
        job = replace(
            self.job,
            options=replace(options.for_ranks(), preload=self._preload()),
            max_restarts=self.retries + options.max_preemptions,
            call=self.job.call | resume_plan.origin_mark(options.resume_from),
            call_id=self.call_id,
            checkpoint_folder=checkpoints.folder,
            lease=checkpoints.lease.uri,
            output_folder=rank_output.run_folder(self.output.root, self.run_id) if self.output else None,
        )
        secrets = options.secret_env()
        # For a single rank, torchrun sets no limit either.
        alone = options.workers == 1 and options.cpus_per_worker is None
        threads = None if alone else max(1, int(options.cpus_per_worker or 1))
        env = self.env | options.plain_env() | secrets | storage.CREDENTIALS.as_environment()
        hidden = *secrets.values(), *self.secrets, *storage.CREDENTIALS.secrets()
        return Launch(job, os.getcwd(), threads, env, hidden, self.project)

    def logs_command(self, *flags: object) -> str | None:
        """Returns the command that prints the ranks' whole output, if that is kept."""
        if not self.output:
            return None
        words = "prefect-gpusafe", "logs", self.run_id, *flags, "--storage", self.output.storage_name
        return shlex.join(map(str, words))

    def more_arguments(self, folder: str) -> tuple[str, ...]:
        left_files = self.options.resume_args and storage.sizes(f"{folder}/{SCRIPT_FOLDER}")
        return self.options.resume_args if left_files else ()

    def _preload(self) -> tuple[str, ...]:
        if self.options.preload is not None:
            return self.options.preload
        if not (self.job.target.can_fork and (self.options.most_workers > 1 or self.retries)):
            return ()
        return (COMPILER, *self.uses)
