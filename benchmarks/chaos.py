"""Injects seeded random faults into deterministic trainings, and compares them with undisturbed runs.

tests/loopback tests/simgpu/simgpu --gpus 3 -- .venv/bin/python benchmarks/chaos.py
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import ray
from prefect import flow
from ray_nodes import RayNodes

from prefect_gpusafe import GPUSafeTaskRunner, gpu_task

# Each kind's weight in the draw. A rank's own fault must be blamed on it, a preemption must give no error, and a loss
# is no rank's fault.
OF_A_RANK = {"kill_rank": 35, "exception": 15, "segfault": 8, "hang": 2, "hang_beside_a_writer": 0.2}
PREEMPTIONS = {"sigterm": 16, "sigterm_under_asyncio": 8, "sigterm_and_failed_save": 6, "sigterm_to_the_node": 5}
LOSSES = {"kill_launcher": 1, "kill_agent": 1, "kill_ray": 0.5}
KINDS = OF_A_RANK | PREEMPTIONS | LOSSES
# On two nodes, the end of a launcher takes all that its node held in memory.
OF_A_NODE = {"kill_launcher": 1, "kill_launcher_within_a_transfer": 1}
ON_TWO_NODES = OF_A_NODE | {"kill_rank": 1, "sigterm": 0.5}
FAULTS_FOR_EACH_ON_TWO_NODES = 16  # A lost node takes many times as long as another fault.
HARMS = ("wrong_weights", "torn_resumes", "wrong_blames", "leaked_processes", "leaked_gpus", "faults_not_injected")


def make_plan(count, draw, weights):
    kinds = [*weights, *draw.choices(list(weights), list(weights.values()), k=count)][:count]
    draw.shuffle(kinds)
    # A hang within a save is borne ten times as long.
    odds = [0.05 if kind.startswith("hang") else 0.4 for kind in kinds]
    return [
        {"kind": kind, "rank": draw.randrange(2), "after": draw.randrange(8), "in_save": draw.random() < chance}
        for kind, chance in zip(kinds, odds, strict=True)
    ]


def is_right(fault, error):
    if fault["kind"] in OF_A_RANK:
        return getattr(error, "rank", None) == fault["rank"]
    return error is None or (fault["kind"] in LOSSES | OF_A_NODE and getattr(error, "rank", None) is None)


def leaks(folder):
    processes = [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("CHAOS_RUN") == folder]
    deadline = time.monotonic() + 10
    while (
        held := ray.cluster_resources().get("GPU", 0) - ray.available_resources().get("GPU", 0)
    ) and time.monotonic() < deadline:
        time.sleep(0.1)
    return {"leaked_processes": len(processes), "leaked_gpus": held}


def chaos(way, plan, folder):
    steps = 25 * (len(plan) // 2 + 12)  # These are whole epochs, which last until every fault has come.
    journal, errors = Path(folder, "journal"), []

    def note_error(task, run, state):
        errors.append((int(journal.read_text().split()[-2]), state.data))
        return True

    train = gpu_task(
        f"chaos_job:{way}",
        workers=2,
        gpus_per_worker="auto",
        env={"CHAOS_RUN": folder},
        retries=len(plan),
        retry_condition_fn=note_error,
        max_preemptions=len(plan),
        stall_timeout_seconds=3,
        keep_checkpoints=2,
    )

    @flow(task_runner=GPUSafeTaskRunner(storage=folder))
    def both():
        calm = train(steps, [], os.getpid(), journal)
        began = time.monotonic()
        disturbed = train(steps, plan, os.getpid(), journal)
        return {"seconds": round(time.monotonic() - began), "wrong_weights": int(calm != disturbed)} | leaks(folder)

    figures = both()
    notes = [line.split() for line in journal.read_text().splitlines()]
    injected = {int(attempt): plan[int(attempt) - 1] for attempt, text in notes if text == "injected"}
    by_attempt = dict(errors)
    wrong = [attempt for attempt, fault in injected.items() if not is_right(fault, by_attempt.get(attempt))]
    for attempt in wrong:
        print(f"Wrong blame in attempt {attempt}, for {injected[attempt]}: {by_attempt.get(attempt)}", file=sys.stderr)
    return figures | {
        "faults": Counter(fault["kind"] for fault in injected.values()),
        "in_a_save": sum(fault["in_save"] for fault in injected.values()),
        "faults_not_injected": len(plan) - len(injected),
        "most_steps_lost": max((int(text[5:]) for _, text in notes if text.startswith("lost=")), default=None),
        "torn_resumes": sum(text == "torn" for _, text in notes),
        "wrong_blames": len(wrong) + len(errors) - len(by_attempt),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="on one node, half of them in each training")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    draw, results = random.Random(options.seed), {}
    for way in ("with_loop", "by_hand"):
        with tempfile.TemporaryDirectory() as scratch:
            results[way] = chaos(way, make_plan(options.faults // 2, draw, KINDS), scratch)
        print(json.dumps(results), flush=True)
    plan = make_plan(max(len(ON_TWO_NODES), options.faults // FAULTS_FOR_EACH_ON_TWO_NODES), draw, ON_TWO_NODES)
    with RayNodes(2) as nodes, GPUSafeTaskRunner(nodes.address), tempfile.TemporaryDirectory() as scratch:
        results["on_two_nodes"] = chaos("with_loop", plan, scratch)
    print(json.dumps(results), flush=True)
    sys.exit(any(figures[harm] for figures in results.values() for harm in HARMS))
