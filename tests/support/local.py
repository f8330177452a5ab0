"""Runs real ranks over the local transport, with neither Ray nor Prefect, and keeps what a user would see."""

import functools
import logging
import sys
import tempfile
import uuid
from dataclasses import dataclass, field, replace

from prefect_gpusafe.checkpoints.manager import CheckpointManager
from prefect_gpusafe.cluster.local import LocalCluster
from prefect_gpusafe.controller.controller import Controller
from prefect_gpusafe.controller.events import AttemptEnded, Launching
from prefect_gpusafe.controller.policy import may_retry
from prefect_gpusafe.controller.rehearsal import Director
from prefect_gpusafe.controller.requests import Requests
from prefect_gpusafe.controller.sinks import LogSink, ResumeLogSink
from prefect_gpusafe.controller.training import Training
from prefect_gpusafe.controller.usage.monitor import UsageMonitor
from prefect_gpusafe.flow.artifacts.pages import ArtifactState
from prefect_gpusafe.protocol.assignment import Job
from prefect_gpusafe.protocol.messages import NotFinite, Reports, Resumed
from prefect_gpusafe.task import payload
from prefect_gpusafe.task.options import TaskOptions
from prefect_gpusafe.task.targets import FunctionTarget, ScriptTarget

_STORAGE = tempfile.TemporaryDirectory(prefix="tests-storage-")


@dataclass
class Ran:
    errors: list = field(default_factory=list)  # the errors of the tries that were retried, or would have been
    events: list = field(default_factory=list)
    records: list = field(default_factory=list)
    artifacts: dict = field(default_factory=dict)
    kept: list = field(default_factory=list)
    usage: UsageMonitor = field(default_factory=UsageMonitor)
    failure: Exception | None = None
    packed: bytes = b""

    @property
    def result(self):
        if self.failure:
            raise self.failure
        return payload.read_results(self.packed)[0] if self.packed else None

    @property
    def error(self):
        assert self.failure, self.logs
        return self.failure

    @property
    def logs(self):
        return "\n".join(record["message"] for record in self.records)

    @property
    def warnings(self):
        return "\n".join(record["message"] for record in self.records if record["level"] == logging.WARNING)

    def warnings_about(self, *facts):
        """Counts the warnings that name all of these, such as a step or an option."""
        warned = (record["message"] for record in self.records if record["level"] == logging.WARNING)
        return sum(all(str(fact) in text for fact in facts) for text in warned)

    @property
    def bad_steps(self):
        """The steps that each check of all steps has found to make the weights NaN."""
        return sorted({tuple(event.steps) for event in self.of_kind(NotFinite) if event.steps})

    @property
    def resumed(self):
        """The step of the checkpoint that each attempt opened first, by the attempt's number."""
        found, attempt = {}, 0
        for event in self.of_kind(Launching | Resumed):
            if isinstance(event, Launching):
                attempt = event.number
            else:
                found.setdefault(attempt, event.step)
        return found

    def of_kind(self, kind):
        return [event for event in self.events if isinstance(event, kind)]


def training_of(target, args, kwargs, options, retries=0):
    options = TaskOptions(**{"gpus_per_worker": 0} | options)
    job = Job(
        target=target if isinstance(target, ScriptTarget) else FunctionTarget.of(target),
        task_run_id=str(uuid.uuid4()),
        import_paths=tuple(path for path in sys.path if not path.startswith((sys.prefix, sys.base_prefix))),
        cwd=options.cwd,
    )
    arguments = functools.partial(payload.pack_arguments, (args, kwargs or {}))
    return Training(job, options, arguments, retries, uses=("prefect_gpusafe.loop.loop",))


def rehearse(target, *args, kwargs=None, steps=20, **options):
    """Returns the rehearsal, and all events."""
    training, seen = training_of(target, args, kwargs, options), []
    cluster = functools.partial(
        LocalCluster, gpus=int(training.options.most_workers * training.options.gpus_per_worker)
    )
    folder = f"{_STORAGE.name}/{training.run_id}"
    return Director(training, cluster, folder, [seen.append], Requests(), steps).rehearse(), seen


def train(
    target, *args, kwargs=None, retries=0, folder=None, cluster=None, sink=None, requests=None, output=None, **options
):
    """Runs one task, and retries it as Prefect would. By default it has no GPU and, to save time, no preload."""
    ran, artifacts = Ran(), ArtifactState()
    training = replace(training_of(target, args, kwargs, {"preload": []} | options, retries), output=output)
    options = training.options
    call = {f"argument {name}": repr(value) for name, value in (kwargs or {}).items()}
    training = replace(training, job=replace(training.job, call=call))
    logger = logging.Logger("task")
    logger.handle = lambda record: ran.records.append({"message": record.getMessage(), "level": record.levelno})
    checkpoints = CheckpointManager(
        str(folder or f"{_STORAGE.name}/{training.run_id}"),
        logger.warning,
        keep_last=options.keep_checkpoints,
        keep_best=options.keep_best,
        resume_from=options.resume_from,
    )
    sinks = [ran.events.append, LogSink(logger), ResumeLogSink(logger), artifacts.record]
    if sink:
        sinks.append(lambda event: sink(event, controller))
    controller = Controller(
        training, cluster or LocalCluster(), checkpoints, sinks, requests or Requests(), usage=ran.usage
    )
    try:
        for _ in range(retries + 1):
            try:
                ran.packed, ran.failure = controller.run(), None
                break
            except Exception as error:
                ran.failure = error
                if not may_retry(error):
                    break
                ran.errors.append(error)
    finally:
        controller.release()
        ran.usage.finish()
        checkpoints.close(None)
    ran.kept = checkpoints.kept()
    ran.artifacts = {kind: data for kind, (data, _) in artifacts.render(ran.kept).items()}
    return ran


def train_on_gpus(target, *args, **options):
    """Within `Machine.environment()`. Each rank has a GPU, and the task's defaults hold."""
    options = {"gpus_per_worker": 1, "preload": None} | options
    cluster = LocalCluster(gpus=options.get("workers", 1) * options["gpus_per_worker"])
    return train(target, *args, cluster=cluster, **options)


def run_script(script, *args, **options):
    return train(ScriptTarget.of(script), *args, **options)


def with_room_to_grow(before, after):
    """The options for a gang that gets room for more ranks once it trains."""
    cluster = LocalCluster(nodes=2, cpus=after)
    large, spare = cluster.alive
    cluster.alive = [small := replace(spare, resources=spare.resources | {"CPU": before})]

    def add_a_node(event, controller):
        if isinstance(event, Reports):
            cluster.alive = [small, large]

    return {"workers": (before, after), "cluster": cluster, "sink": add_a_node}


def preempted_and_smaller(before, after):
    """The options for a gang that has less room after its first attempt."""
    cluster = LocalCluster(cpus=before)

    def shrink(event, controller):
        if isinstance(event, AttemptEnded):
            cluster.alive = LocalCluster(cpus=after).alive
            controller.release()

    return {"workers": (after, before), "cluster": cluster, "sink": shrink}
