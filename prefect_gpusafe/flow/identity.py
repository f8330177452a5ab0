"""Names the checkpoint folder of a call, so that the same call finds it again after any kind of retry."""

import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from prefect.context import FlowRunContext, TaskRunContext

from ..checkpoints import resume_plan, storage
from ..checkpoints.format import key_folder, slug
from ..checkpoints.markers import scan
from ..common.redaction import named_as_secrets
from ..task import payload
from ..task.options import TaskOptions
from ..task.payload import Arguments
from .call import Call
from .digest import digest

COMPARED_CALLS = 20

_counting = threading.Lock()
# For a flow run and a folder, it holds a try of the flow that left checkpoints there.
_saved_in: dict[tuple[object, str], int] = {}


@dataclass(frozen=True)
class Identity:
    folder: str
    call_id: str  # Under a key, it tells this call from others that use the folder.
    parts: dict[str, str]  # a short digest of each thing that makes the call what it is, by name

    def note_saved(self) -> None:
        if (flow := FlowRunContext.get()) and flow.flow_run:
            _saved_in.setdefault((flow.flow_run.id, self.folder), flow.flow_run.run_count)

    def saved_in_earlier_try(self) -> bool:
        """Returns whether this process has seen an earlier try of the flow run save in the folder."""
        run = getattr(FlowRunContext.get(), "flow_run", None)
        return run is not None and _saved_in.get((run.id, self.folder), run.run_count) < run.run_count


def identify(name: str, call: Call, arguments: Arguments, root: str, warn: Callable[[str], None]) -> Identity:
    """Task run ids do not survive a flow retry, and a count alone would swap calls that come in another order."""
    options, (args, kwargs) = call.options, arguments
    former_call = name, str(call.target), _former_identity(options), args, sorted(kwargs.items())
    pickled = payload.fingerprint(former_call, call.target.flow_module)
    keyed = options.checkpoint_key and f"{root}/{key_folder(options.checkpoint_key)}"
    flow, task = FlowRunContext.get(), TaskRunContext.get()
    assert task
    if not (flow and flow.flow_run):
        return Identity(keyed or f"{root}/{task.task_run.id}/{slug(name)}", str(task.task_run.id), {})
    run_folder = f"{root}/{flow.flow_run.id}"
    if flow.detached:  # This is a Ray worker, where no count of the flow's calls is kept.
        return Identity(keyed or f"{run_folder}/{slug(name)}-{task.task_run.id}", str(task.task_run.id), {})

    positional, named = list(map(digest, args)), {key: digest(value) for key, value in kwargs.items()}
    by_value = digest((name, str(call.target), options.identity(), positional, named))
    parts = {"the target": digest(str(call.target)), "workers": digest(options.workers), "cwd": digest(options.cwd)}
    parts |= {f"env {key}": digest(value) for key, value in options.identifying_env().items()}
    parts |= {
        f"argument {key}": one for key, one in (dict(zip(call.labels(args), positional, strict=True)) | named).items()
    }
    parts = {key: one[:8] for key, one in parts.items()}

    current, former = (_next_folder(flow, f"{slug(name)}-{one[:16]}") for one in (by_value, pickled))
    call_id = f"{flow.flow_run.id}/{current}"
    if keyed:
        return Identity(keyed, call_id, parts)
    existing = storage.names(run_folder)
    if current not in existing and former in existing and not options.resume_from:
        current = former
    if flow.flow_run.run_count > 1 and current not in existing:
        unclaimed = [one for one in existing if _is_unclaimed_call(one, name, flow)]
        folders = [f"{run_folder}/{one}" for one in sorted(unclaimed)[:COMPARED_CALLS]]
        _warn_of_other_calls(folders, parts | resume_plan.origin_mark(options.resume_from), warn)
    return Identity(f"{run_folder}/{current}", call_id, parts)


def _former_identity(options: TaskOptions) -> str:
    """Returns the options as an older release identified them.

    With `payload.fingerprint`, that gives the folder name under which it saved the same call.
    """
    plain = options.plain_env()
    hidden = named_as_secrets(plain)
    return repr((options.workers, sorted(item for item in plain.items() if item[1] not in hidden)))


def _next_folder(flow: FlowRunContext, stem: str) -> str:
    with _counting:  # this mapping starts empty on every try of the flow
        count = flow.task_run_dynamic_keys[stem] = int(flow.task_run_dynamic_keys.get(stem, 0)) + 1
    return f"{stem}-{count}"


def _is_unclaimed_call(folder: str, name: str, flow: FlowRunContext) -> bool:
    """Returns whether the folder belongs to this task, and to no call that this try of the flow has made."""
    match = re.fullmatch(rf"({slug(name)}-[0-9a-f]{{16}})-(\d+)", folder)
    return match is not None and int(match[2]) > int(flow.task_run_dynamic_keys.get(match[1], 0))


def _warn_of_other_calls(folders: Sequence[str], parts: dict[str, str], warn: Callable[[str], None]) -> None:
    differences = {}
    for folder in folders:
        if newest := next((stored for stored in scan(folder).stored if stored.complete), None):
            theirs = newest.markers[0].part.call or parts  # an older marker does not say
            differences[folder] = sorted(key for key in parts | theirs if parts.get(key) != theirs.get(key))
    if differences:
        folder, names = min(differences.items(), key=lambda item: len(item[1]))
        warn(
            f"This call starts afresh, although an earlier try of the flow left checkpoints of the same task in "
            f"{folder}. That call differs in {', '.join(names) or 'its arguments or options'}. If both are one "
            "training, persist the results of the tasks that make its arguments, or give it a checkpoint_key."
        )
