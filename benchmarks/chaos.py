"""Injects seeded random faults into a deterministic training, and compares it with an undisturbed run.

tests/loopback tests/simgpu/simgpu --gpus 2 -- .venv/bin/python benchmarks/chaos.py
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

from prefect_gpusafe import GPUSafeTaskRunner, gpu_task

KINDS = {"kill_rank": 10, "sigterm": 6, "hang": 3, "kill_launcher": 1.5, "kill_agent": 1.5}


def make_plan(count, seed):
    draw = random.Random(seed)
    kinds = [*KINDS, *draw.choices(list(KINDS), list(KINDS.values()), k=count)][:count]
    draw.shuffle(kinds)
    # A hang within a save is borne ten times as long, so fewer of those are drawn.
    odds = [0.15 if kind == "hang" else 0.4 for kind in kinds]
    return [
        {"kind": kind, "rank": draw.randrange(2), "after": draw.randrange(8), "in_save": draw.random() < chance}
        for kind, chance in zip(kinds, odds, strict=True)
    ]


def chaos(plan, folder):
    errors = []
    train = gpu_task(
        "chaos_job:train",
        workers=2,
        gpus_per_worker="auto",
        backend="gloo",
        env={"CHAOS_RUN": folder},
        retries=len(plan),
        retry_condition_fn=lambda task, run, state: errors.append(state.data) is None,
        max_preemptions=len(plan),
        stall_timeout_seconds=3,
        keep_checkpoints=2,
    )
    steps, journal = 16 * len(plan) + 200, Path(folder, "journal")

    @flow(task_runner=GPUSafeTaskRunner(storage=folder))
    def both():
        calm = train(steps, [], os.getpid(), journal)
        began = time.monotonic()
        disturbed = train(steps, plan, os.getpid(), journal)
        seconds = time.monotonic() - began
        processes = [
            p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("CHAOS_RUN") == folder
        ]
        deadline = time.monotonic() + 10
        while (
            held := ray.cluster_resources().get("GPU", 0) - ray.available_resources().get("GPU", 0)
        ) and time.monotonic() < deadline:
            time.sleep(0.1)
        return calm == disturbed, seconds, len(processes), held

    identical, seconds, processes, gpus = both()
    notes = [line.split() for line in journal.read_text().splitlines()]
    injected = [plan[int(attempt) - 1] for attempt, text in notes if text == "injected"]
    # SIGTERM uses no retry, so it gives no error. A lost launcher or agent is no rank's fault.
    expected = [
        fault["rank"] if fault["kind"] in ("kill_rank", "hang") else None
        for fault in injected
        if fault["kind"] != "sigterm"
    ]
    blamed = [error.rank for error in errors]
    return {
        "faults": Counter(fault["kind"] + " in a save" * fault["in_save"] for fault in injected),
        "identical_weights": identical,
        "torn_resumes": sum(text == "torn" for _, text in notes),
        "wrong_blames": sum(a != b for a, b in zip(expected, blamed, strict=False)) + abs(len(expected) - len(blamed)),
        "leaked_processes": processes,
        "leaked_gpus": gpus,
        "seconds": round(seconds),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        figures = chaos(make_plan(options.faults, options.seed), scratch)
    print(json.dumps(figures))
    harm = [figures[name] for name in ("torn_resumes", "wrong_blames", "leaked_processes", "leaked_gpus")]
    sys.exit(any(harm) or not figures["identical_weights"] or figures["faults"].total() != options.faults)
