"""Looks into running gangs, through the boards on which their flows show them."""

import contextlib
import itertools
import json
import secrets
import sys
import time
from collections import defaultdict
from collections.abc import Generator, Iterable
from typing import Any

from prefect.settings import get_current_settings
from rich.console import Console
from rich.table import Table

from ..cluster.address import cluster_to_join
from ..common.text import printable
from ..common.timeouts import TIMEOUTS, polling
from ..errors import GPUSafeError, plural
from ..flow.settings import Settings
from ..protocol.board import Board
from .storage_commands import whole_id

POLL_SECONDS = 0.2
Gang = dict[str, Any]  # the fields of a GangStatus


def list_gangs(address: str | None, as_json: bool) -> None:
    by_id: dict[str, Gang] = {}
    with contextlib.closing(_boards(address)) as boards:
        for board in boards:
            by_id = {gang["task_run_id"]: _with_ages(gang) for gang in board.gangs()} | by_id
    gangs = sorted(by_id.values(), key=lambda gang: (gang["flow"] or "", gang["task"], gang["task_run_id"]))
    if as_json:
        print(json.dumps(gangs, indent=2))
        return
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    for gang in gangs:
        console.print(printable(_describe(gang)))
        table = Table("  Rank", "Node", "GPU", "Process", box=None)
        for rank in gang["ranks"]:
            table.add_row(f"  {rank['rank']}", rank["node"], ", ".join(rank["gpus"]) or "-", str(rank["pid"] or "-"))
        console.print(*([table] if gang["ranks"] else []), "")
    console.print(f"{len(gangs)} {plural('gang', len(gangs))}")


def show_stacks(typed: str, address: str | None, as_json: bool) -> None:
    answer = _ask(typed, address, {}, TIMEOUTS.gather_stacks + TIMEOUTS.silent_flow)
    ranks_by_stack = defaultdict(list)
    for stacks in answer["stacks"]:
        for thread, stack in (stacks["threads"] or {}).items():
            ranks_by_stack[thread, stack].append(stacks["rank"])
    groups: list[dict[str, Any]] = [
        {"thread": thread, "ranks": ranks, "stack": stack} for (thread, stack), ranks in ranks_by_stack.items()
    ]
    groups.sort(key=lambda group: (group["thread"] != "MainThread", group["thread"], len(group["ranks"])))
    silent = [stacks["rank"] for stacks in answer["stacks"] if stacks["threads"] is None]
    if as_json:
        print(json.dumps({"stacks": groups, "without_answer": silent}, indent=2))
        return
    if silent:
        print(f"{_ranks(silent)}: no answer. The process is starting, stopped, stuck in the kernel or gone.\n")
    for group in groups:
        print(printable(f"{_ranks(group['ranks'])}, {group['thread']}:\n{group['stack']}\n"))


def profile(typed: str, address: str | None, as_json: bool, *, rank: int, steps: int, seconds: float) -> None:
    answer = _ask(typed, address, {"profile": {"rank": rank, "steps": steps}}, seconds)
    if as_json:
        print(json.dumps(answer, indent=2))
        return
    count = f"{answer['steps']} whole {plural('step', answer['steps'])}"
    print(f"The trace has {count} of rank {rank}. Open it in Perfetto.", file=sys.stderr)
    print(printable(answer["trace"]))


def _boards(address: str | None) -> Generator[Board, None, None]:
    """Yields the boards to look at, and never starts a Ray.

    This machine's comes first, so that a cluster is joined only if it is needed.
    """
    if (address or "").strip() in ("", "local"):
        yield Board.in_home(get_current_settings().home)
    if cluster := cluster_to_join(address, lambda: Settings().address):
        from ..cluster.cluster import cluster_board
        from ..cluster.connection import COMMAND_LINE_OPTIONS, connect

        with connect(cluster, COMMAND_LINE_OPTIONS):
            yield cluster_board()


def _ask(typed: str, address: str | None, question: dict[str, Any], seconds: float) -> dict[str, Any]:
    with contextlib.closing(_boards(address)) as boards:
        for board in boards:
            if task_run_id := whole_id(typed, [gang["task_run_id"] for gang in board.gangs()]):
                answer = _wait_for_answer(board, question | {"task_run_id": task_run_id}, seconds)
                if "problem" in answer:
                    raise GPUSafeError(answer["problem"])
                return answer
    raise GPUSafeError(
        f"No gang of a task run {typed!r} is running or waiting. `prefect-gpusafe ps` lists those that are. It sees "
        "the flows that use this Prefect home, and with --address those of a cluster."
    )


def _wait_for_answer(board: Board, question: dict[str, Any], seconds: float) -> dict[str, Any]:
    name = secrets.token_hex(6)
    board.requests.put(name, question | {"time": time.time()})
    try:
        for turn, _ in enumerate(polling(seconds, POLL_SECONDS), 1):
            is_gone = turn % 10 == 0 and all(gang["task_run_id"] != question["task_run_id"] for gang in board.gangs())
            if answer := board.answers.read().get(name):
                return {key: value for key, value in answer.items() if key != "time"}
            if is_gone:
                return {"problem": "The task run has ended without an answer."}
    finally:
        board.requests.delete(name)
        board.answers.delete(name)
    if "profile" not in question:
        return {"problem": f"The flow's process has not answered within {seconds:g} s."}
    return {
        "problem": f"The rank has not made those steps within {seconds:g} s. A step is one of a loop or a fit, or "
        "else of an optimizer, or else a report. Raise --timeout, or see where it stands with `prefect-gpusafe stacks`."
    }


def _with_ages(gang: Gang) -> Gang:
    """Replaces the times of the snapshot and the checkpoint by their ages in seconds."""
    times = {f"{name}_age": gang[f"{name}_at"] for name in ("snapshot", "checkpoint")}
    ages = {name: at and round(max(0, time.time() - at), 1) for name, at in times.items()}
    return {name: value for name, value in gang.items() if not name.endswith("_at")} | ages


def _describe(gang: Gang) -> str:
    of_flow = f" in the flow {gang['flow']} ({gang['flow_run']})" if gang["flow"] else ""
    facts = [gang["state"], f"attempt {gang['attempt']}"]
    facts += [] if gang["step"] is None else [f"step {gang['step']}"]
    for name in ("snapshot", "checkpoint"):
        facts.append(f"no {name}" if (age := gang[f"{name}_age"]) is None else f"{name} {age:,.0f} s old")
    waiting = f"\n  It waits for {gang['waits_for']}." if gang["waits_for"] else ""
    return f"{gang['task_run_id']}  {gang['task']}{of_flow}\n  {', '.join(facts).capitalize()}.{waiting}"


def _ranks(numbers: Iterable[int]) -> str:
    """Names the ranks as in "Ranks 0-2, 5"."""
    ordered = sorted(numbers)
    runs = [
        [rank for _, rank in run] for _, run in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    ]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"{plural('Rank', len(ordered))} {listed}"
