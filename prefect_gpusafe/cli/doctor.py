"""Asks every node about its GPUs and versions, and shows the answers."""

from dataclasses import asdict, replace
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from rich.console import Console
from rich.table import Column, Table

from .. import __version__
from ..cluster.cluster import alive_hosts
from ..cluster.connection import COMMAND_LINE_OPTIONS, connect
from ..cluster.survey import Survey, survey
from ..common.text import printable
from ..common.timeouts import TIMEOUTS
from ..errors import plural
from ..flow.settings import Settings


def examine(address: str | None) -> list[Survey]:
    with connect(address, COMMAND_LINE_OPTIONS, lambda: Settings().address):
        hosts = alive_hosts()
        idle = ray.available_resources().get("GPU") == ray.cluster_resources().get("GPU")
        asked = [
            ray.remote(survey)
            .options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(host.id, soft=False))
            .remote(host, idle)
            for host in hosts
        ]
        ray.wait(asked, num_returns=len(asked), timeout=TIMEOUTS.doctor_answer)
        nodes = []
        for host, answer in zip(hosts, asked, strict=True):
            try:
                nodes.append(ray.get(answer, timeout=1))
            except ray.exceptions.RayError as error:
                cause = str(error).strip().rpartition("\n")[2]
                finding = f"The node cannot be examined: {cause} Check that it is up, and has prefect-gpusafe."
                nodes.append(Survey(host.address, host.gpus, findings=[finding]))
    return [replace(node, findings=node.findings + _disagreements(node, nodes)) for node in nodes]


def _disagreements(node: Survey, nodes: list[Survey]) -> list[str]:
    found = []
    if node.package not in (None, __version__):
        found.append(f"It has prefect-gpusafe {node.package}, not {__version__}. Install one version everywhere.")
    peers = {other.torch for other in nodes if other.torch and other.declared}
    if node.declared and node.torch and len(peers) > 1:
        found.append(f"The GPU nodes have torch {' and '.join(sorted(peers))}. Install one version on all of them.")
    return found


def as_json(node: Survey) -> dict[str, Any]:
    """Returns a node's survey as JSON values. In the output, a fault that is transient is called "passing"."""
    return asdict(node, dict_factory=lambda items: {"passing" if k == "transient" else k: v for k, v in items})


def show(nodes: list[Survey]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    for node in nodes:
        console.print(
            f"Node {node.address}: Ray declares {node.declared} GPUs, the driver sees {node.seen}", style="bold"
        )
        versions = {"driver": node.driver, "torch": node.torch, "prefect-gpusafe": node.package}
        console.print(", ".join(f"{name} {version or 'none'}" for name, version in versions.items()))
        console.print("Mask: " + (" ".join(f"{name}={value!r}" for name, value in node.masks.items()) or "none"))
        if node.gpus:
            table = Table("Ray", "Id", "Name", Column("UUID", min_width=40), "Health", box=None)
            for gpu in node.gpus:
                slot = str(gpu.slot) if gpu.slot < node.declared else "-"
                table.add_row(slot, gpu.id, gpu.name or "-", gpu.uuid or "-", "see below" if gpu.fault else "good")
            console.print(table)
        for finding in node.findings:
            console.print(printable(f"Finding: {finding}"), style="red")
        for note in node.notes:
            console.print(printable(f"Note: {note}"))
        console.print()
    count = sum(len(node.findings) for node in nodes)
    console.print(f"{count or 'No'} {plural('finding', count)}.")
