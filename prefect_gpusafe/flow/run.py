"""One task run, from its first attempt to its last. Each of Prefect's tries is one call of `train`."""

import concurrent.futures
import contextvars
import logging
import os
import re
import sys
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from prefect.context import TaskRunContext
from prefect.logging import get_run_logger

from .. import messages, payload
from ..checkpoints.checkpoint import reference_to
from ..checkpoints.manager import CheckpointManager
from ..cluster.agent import Launch
from ..cluster.connection import Connection
from ..cluster.gang import Gang
from ..cluster.monitor import Outcome
from ..cluster.placement import Placement, alive_hosts
from ..cluster.project import import_paths
from ..cluster.shapes import ResourceRequest
from ..cluster.waiter import SLICE_SECONDS, Stopped, Waiter
from ..errors import RankError
from ..payload import Arguments
from ..timeouts import TIMEOUTS
from .artifacts import Artifacts
from .call import Call
from .identity import call_folder
from .scripts import ScriptResult, command_line

if TYPE_CHECKING:
    from .tasks import GPUTask

_LEVEL = re.compile(r"\b(CRITICAL|ERROR|WARNING)\b|\w(Warning): ")


@dataclass(frozen=True)
class RunnerConfig:
    """Where a runner's tasks train and save."""

    connection: Connection
    storage: str
    wait_for_nodes: bool


class Run:
    def __init__(self, task: "GPUTask", site: RunnerConfig, stop: threading.Event) -> None:
        assert isinstance(task.fn, Call)
        self._task, self._spec, self._source = task, task.spec, task.fn.source
        self._site, self._stop = site, stop
        self._interrupted = threading.Event()
        self._folder = ""
        self._lineage: CheckpointManager | None = None
        self._artifacts: Artifacts | None = None
        self._gang: Gang | None = None
        self._request: ResourceRequest | None = None
        self._placed_before = False
        self._avoid: set[str] = set()
        self._attempts = self._preemptions = 0

    def train(self, arguments: Arguments) -> Any:
        # A timeout or Ctrl-C is raised in this thread at any instruction, so another one holds the resources.
        self._interrupted.clear()
        if self._task.target.is_script:
            arguments = command_line(arguments)
        with concurrent.futures.ThreadPoolExecutor(1, "gpusafe-gang") as pool:
            try:
                steering = pool.submit(contextvars.copy_context().run, self._steer, arguments)
                while not concurrent.futures.wait([steering], SLICE_SECONDS).done:
                    pass
            except BaseException:
                self._interrupted.set()
                raise
        packed, lineage = steering.result(), self._lineage
        self.close()
        if lineage and self._task.target.is_script:
            newest = next((reference_to(stored) for stored in lineage.kept()), None)
            return ScriptResult(f"{lineage.folder}/{messages.SCRIPT_FOLDER}", newest)
        return payload.read_result(packed)

    def release(self) -> None:
        gang, self._gang = self._gang, None
        if gang:
            gang.close()

    def close(self) -> None:
        self.release()
        lineage, artifacts, self._lineage, self._artifacts = self._lineage, self._artifacts, None, None
        hurried = self._stop.is_set() or self._interrupted.is_set()
        if lineage:
            lineage.close(TIMEOUTS.close_when_stopped if hurried else None)
        if artifacts:
            artifacts.close(TIMEOUTS.close_when_stopped if hurried else None)

    def _steer(self, arguments: Arguments) -> bytes:
        self._logger = cast("logging.LoggerAdapter[logging.Logger]", get_run_logger())
        waiter = Waiter(lambda: self._stop.is_set() or self._interrupted.is_set(), self._logger.info)
        self._check_target(arguments)
        self._folder = self._folder or call_folder(self._task.name, self._task.target, self._spec, arguments)
        lineage = self._lineage = self._lineage or CheckpointManager(
            f"{self._site.storage}/{self._folder}",
            self._logger.warning,
            keep_last=self._spec.keep_checkpoints,
            keep_best=self._spec.keep_best,
            shared=bool(self._spec.checkpoint_key),
        )
        artifacts = self._artifacts = self._artifacts or Artifacts(self._task.name, lineage.kept, self._logger)
        while True:
            self._attempts += 1
            artifacts.begin_attempt(self._attempts)
            try:
                outcome = self._attempt(arguments, lineage, artifacts, waiter)
                if outcome.error is None and self._gang:
                    packed = b"" if self._task.target.is_script else self._gang.result(waiter)
                    artifacts.end_attempt("succeeded")
                    return packed
            except BaseException as error:
                self.release()
                stopped = isinstance(error, Stopped)
                cause = "The task was cancelled or timed out." if stopped else str(error)
                artifacts.end_attempt("stopped" if stopped else "failed", cause)
                raise
            artifacts.end_attempt("preempted" if outcome.preempted else "failed", str(outcome.error), outcome.stacks)
            self._go_on_or_raise(outcome)

    def _attempt(
        self, arguments: Arguments, lineage: CheckpointManager, artifacts: Artifacts, waiter: Waiter
    ) -> Outcome:
        spec = self._spec
        need = self._request = self._request or self._work_out_need()
        if self._gang and not self._gang.healthy(need.share, waiter):
            self._logger.warning("A node or a GPU of the last attempt is no longer usable, so the gang moves.")
            self.release()
        if not self._gang:
            self._place(need, arguments, lineage, artifacts, waiter)
        assert self._gang
        token, generation, resume = lineage.begin_attempt()
        artifacts.resume_at(resume.step if resume else None)
        start = f"from the checkpoint of step {resume.step}" if resume else "with no checkpoint to resume"
        self._logger.info("Attempt %d starts %s.", self._attempts, start)
        context = TaskRunContext.get()
        assert context
        attempt = messages.Attempt(
            number=self._attempts,
            run_id=str(context.task_run.id),
            token=token,
            generation=generation,
            resume=resume,
            max_restarts=self._task.retries + spec.max_preemptions,
            backend=spec.backend,
            collective_timeout_seconds=spec.collective_timeout_seconds,
            gpu_share=need.share,
        )
        return self._gang.attempt(attempt, spec.stall_timeout_seconds, spec.grace_seconds, waiter)

    def _go_on_or_raise(self, outcome: Outcome) -> None:
        """Returns only for a preemption that may restart without using a retry."""
        assert self._gang
        assert outcome.error
        suspect = {node.host.id for node in self._gang.nodes if node.lost or node.host.name in outcome.preempted}
        self._avoid |= suspect
        if suspect and (len(alive_hosts()) > 1 or outcome.draining):
            self.release()
        if not outcome.preempted:
            raise outcome.error
        self._preemptions += 1
        limit = self._spec.max_preemptions
        if self._preemptions > limit:
            message = f"{outcome.error} The attempt was interrupted, and max_preemptions={limit} is used up."
            raise RankError(message, rank=getattr(outcome.error, "rank", None))
        self._logger.warning("%s Restarting after preemption %d of %d.", outcome.error, self._preemptions, limit)

    def _check_target(self, arguments: Arguments) -> None:
        """Refuses now what a rank would refuse after the wait for GPUs."""
        source = self._source
        if self._spec.runtime_env:  # which may bring other code than the flow sees
            return
        if source.problem and (source.file or self._site.connection.embedded):
            raise source.problem
        if source.signature and source.exact:
            self._task.target.check_call(source.signature, *arguments)

    def _work_out_need(self) -> ResourceRequest:
        spec, gpus = self._spec, self._spec.gpus_per_worker
        if gpus == "auto":
            gpus = float(any(host.gpus for host in alive_hosts()))
            self._logger.info(
                "The cluster has GPUs: each rank gets one." if gpus else "The cluster has no GPU: training on CPU."
            )
        cpus = float(not gpus) if spec.cpus_per_worker is None else spec.cpus_per_worker
        return ResourceRequest(spec.workers, spec.workers_per_node, gpus, cpus, spec.resources, spec.accelerator_type)

    def _place(
        self,
        need: ResourceRequest,
        arguments: Arguments,
        lineage: CheckpointManager,
        artifacts: Artifacts,
        waiter: Waiter,
    ) -> None:
        def observe(event: messages.Event) -> None:
            match event:
                case messages.Output(rank, text):
                    self._logger.log(_level(text), "[rank %d] %s", rank, text)
                case messages.Reports():
                    artifacts.report(event)
                case messages.Saved(marker):
                    lineage.record(marker)
                case messages.Ready(safe_to_fork=False):
                    self._logger.info("Python, torch or preload starts CUDA or a thread: ranks start afresh each time.")

        launch = self._launch(need, lineage)
        reservation = Placement(
            need,
            self._spec.runtime_env,
            waiter.limited_to(self._spec.placement_timeout_seconds),
            avoid=self._avoid,
            expect_nodes=self._site.wait_for_nodes or self._placed_before,
        ).reserve()
        self._placed_before = True
        gang = self._gang = Gang(reservation, observe)
        gang.set_up(launch, lambda: payload.pack_arguments(arguments), waiter)
        artifacts.place(
            [(info, node.host.address, node.gpus, node.mask) for node in gang.nodes for info in gang.ranks(node)]
        )

    def _launch(self, need: ResourceRequest, lineage: CheckpointManager) -> Launch:
        connection, spec, source, target = self._site.connection, self._spec, self._source, self._task.target
        if target.file and source.file:
            as_written = source.file == Path(target.file).absolute() and connection.project.root is None
            target = target if as_written else replace(target, file=connection.project.on_node(source.file))
        job = messages.Job(
            target,
            tuple(map(connection.project.on_node, import_paths())),
            lineage.folder,
            lineage.lease.uri,
            source_digest=None if connection.embedded or spec.runtime_env else source.digest,
            flow_has_module=target.module in sys.modules,
            preload=self._preload(),
        )
        secrets = spec.secret_env()
        alone = spec.workers == 1 and spec.cpus_per_worker is None  # then torchrun sets no limit either
        threads = None if alone else max(1, int(need.cpus))
        return Launch(job, os.getcwd(), threads, spec.plain_env() | secrets, tuple(secrets.values()))

    def _preload(self) -> tuple[str, ...]:
        if self._spec.preload is not None:
            return self._spec.preload
        forks_often = (self._spec.workers > 1 or self._task.retries) and not self._task.target.is_script
        return ("torch._dynamo",) if forks_often else ()  # every optimizer imports it, which takes seconds


def _level(line: str) -> int:
    found = _LEVEL.search(line, 0, 120)
    return logging.getLevelNamesMapping()[(found[1] or found[2]).upper()] if found else logging.INFO
