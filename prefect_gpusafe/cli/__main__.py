"""Declares the commands and their flags."""

import json
import sys
from dataclasses import asdict
from typing import Annotated, Literal
from uuid import UUID

import typer

from ..common.text import printable
from ..errors import GPUSafeError, plural

app = typer.Typer(
    help="Looks into running gangs, and explains GPUs, imports and checkpoints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
TaskRun = Annotated[str, typer.Argument(metavar="ID", help="A task run's id, or its first characters.")]
Address = Annotated[
    str | None,
    typer.Option(help="A standing Ray cluster. By default: this machine's flows, and the settings' cluster."),
]
StorageName = Annotated[str | None, typer.Option(help="A folder, URL or block slug. By default, the settings'.")]
Rank = Annotated[int, typer.Option(min=0)]


@app.command()
def ps(address: Address = None, as_json: Json = False) -> None:
    """Lists the gangs that run or wait."""
    from . import gang_commands

    gang_commands.list_gangs(address, as_json)


@app.command()
def stacks(task_run: TaskRun, address: Address = None, as_json: Json = False) -> None:
    """Prints where the threads of every rank stand. The training goes on."""
    from . import gang_commands

    gang_commands.show_stacks(task_run, address, as_json)


@app.command()
def profile(
    task_run: TaskRun,
    rank: Rank = 0,
    steps: Annotated[int, typer.Option(min=1, max=50)] = 5,
    timeout: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="How long to wait for those steps.")] = 600,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Records one rank's next steps with torch's profiler, and prints the path of the trace."""
    from . import gang_commands

    gang_commands.profile(task_run, address, as_json, rank=rank, steps=steps, seconds=timeout)


@app.command()
def logs(
    task_run: TaskRun,
    rank: Rank = 0,
    attempt: Annotated[int | None, typer.Option(min=1, help="By default, the last one with any output.")] = None,
    storage: StorageName = None,
    as_json: Json = False,
) -> None:
    """Prints all that one rank has printed, during the run or after it."""
    from ..flow.settings import choose_storage
    from . import storage_commands

    storage_commands.show_output(choose_storage(storage), task_run, attempt, rank, as_json)


@app.command()
def doctor(
    address: Annotated[
        str | None, typer.Option(help="A Ray cluster. By default: the settings', or this machine.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Compares each node's GPUs with what Ray declares, and checks their health and the versions."""
    from . import doctor

    nodes = doctor.examine(address)
    if as_json:
        print(json.dumps({"nodes": [doctor.as_json(node) for node in nodes]}, indent=2))
    else:
        doctor.show(nodes)
    raise typer.Exit(int(any(node.findings for node in nodes)))


@app.command()
def audit(
    target: Annotated[str, typer.Argument(help="A module, a file, or a task's target.")], as_json: Json = False
) -> None:
    """Says whether importing TARGET starts CUDA, and where. It needs no GPU."""
    from .auditing import audit

    result = audit(target)
    print(json.dumps(asdict(result), indent=2) if as_json else printable(str(result)))
    raise typer.Exit(int(result.starts_cuda))


@app.command()
def checkpoints(
    action: Annotated[Literal["list", "prune"], typer.Argument()] = "list",
    storage: StorageName = None,
    task: Annotated[str | None, typer.Option(help="Only those of the task with this name.")] = None,
    flow_run: Annotated[UUID | None, typer.Option(help="Only those of this flow run.")] = None,
    key: Annotated[str | None, typer.Option(help="Only those under this checkpoint_key.")] = None,
    keep: Annotated[int | None, typer.Option(min=0, help="Prune all but this many of each call or key.")] = None,
    keep_runs: Annotated[int | None, typer.Option(min=0, help="Prune all but each task's newest flow runs.")] = None,
    older_than: Annotated[float | None, typer.Option(min=0, metavar="DAYS", help="Prune only older ones.")] = None,
    keep_best: Annotated[str | None, typer.Option(metavar="METRIC:min|max", help="Spare each call's best.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would be pruned.")] = False,
    as_json: Json = False,
) -> None:
    """Lists whole checkpoints, newest first, or prunes those that no run is using, and their ranks' output."""
    metric, _, mode = (part.strip() for part in (keep_best or "").rpartition(":"))
    if action == "prune" and storage is not None and not storage.strip():
        raise typer.BadParameter("It is empty. To prune the settings' storage, leave it out.", param_hint="--storage")
    if keep_best is not None and not (metric and mode in ("min", "max")):
        raise typer.BadParameter("Write it as loss:min or accuracy:max.", param_hint="--keep-best")
    if (action == "prune") != ((keep, keep_runs, older_than) != (None, None, None)):
        raise typer.BadParameter("prune needs --keep, --keep-runs or --older-than, and list takes none of them.")
    from ..checkpoints import catalog
    from ..flow.settings import choose_storage
    from . import storage_commands

    root = choose_storage(storage)
    if action == "list":
        folders = catalog.find_folders(root, task, flow_run, key)
        storage_commands.show_checkpoints(catalog.newest_first(folders), root, as_json, "Found")
        return
    best = (metric, mode) if keep_best else None
    unwanted, outputs, in_use = catalog.prune(
        root, (task, flow_run, key), keep=keep, keep_runs=keep_runs, keep_best=best, days=older_than, dry_run=dry_run
    )
    for folder in in_use:
        print(printable(f"Leaving {folder} alone, as a run is using it."), file=sys.stderr)
    verb = "Would prune" if dry_run else "Pruned"
    storage_commands.show_checkpoints(unwanted, root, as_json, verb)
    if outputs and not as_json:
        print(f"{verb} the output of {len(outputs)} {plural('task run', len(outputs))}.")


def main() -> None:
    try:
        app(prog_name="prefect-gpusafe")
    except GPUSafeError as error:
        print(printable(str(error)), file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
