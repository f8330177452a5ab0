"""Declares the commands and their flags."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from ..errors import GPUSafeError

app = typer.Typer(
    help="Explains GPUs, imports and checkpoints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]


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
        print(json.dumps({"nodes": [asdict(node) for node in nodes]}, indent=2))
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
    print(json.dumps(asdict(result), indent=2) if as_json else result)
    raise typer.Exit(int(result.starts_cuda))


def main() -> None:
    try:
        app(prog_name="prefect-gpusafe")
    except GPUSafeError as error:
        print(error, file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
