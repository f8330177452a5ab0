"""How much work outlasts failures, and what the loop costs. Each function is one part of the benchmark."""

import random
import statistics
import tempfile
import time

from figures import show, table
from launchers import gpusafe, in_a_flow, torchrun, trial

from prefect_gpusafe import GPUSafeTaskRunner, gpu_task

WAYS = {
    "with_torch_save": torchrun,
    "with_async_save": torchrun,
    "with_save_checkpoint": gpusafe,
    "with_loop": gpusafe,
}
STEP_SECONDS, KILL_SECONDS = 0.1, 30


def kills(options):
    """One round, since it is long. A kill falls at a seeded moment in the first 20 s of every 30."""
    for megabytes in options.megabytes:
        print(f"\nShare of {options.seconds} s that ends as training progress, with {megabytes} MB of state")
        for way in options.ways or WAYS:
            draw = random.Random(options.seed)
            moments = [start + draw.uniform(5, 20) for start in range(0, options.seconds, KILL_SECONDS)]
            with trial(WAYS[way], way=way, megabytes=megabytes) as run:
                run.launch_seconds()
                first, began = run.steps()
                lost, restarts = [], []
                for moment in moments:
                    time.sleep(max(0, began + moment - time.time()))
                    reached, killed = run.steps()[0], run.kill_a_rank()
                    restarts.append(run.first_step_after(killed) - STEP_SECONDS)
                    lost.append((reached + 1 - run.events("first")[-1]["step"]) * STEP_SECONDS)
                time.sleep(max(0, began + options.seconds - time.time()))
                share = (run.steps()[0] - first) * STEP_SECONDS / (time.time() - began)
            each = f"{statistics.mean(restarts):.2f} s to restart"
            each += f" and {statistics.mean(lost):.2f} s redone (at most {max(lost):.1f})"
            print(f"  {WAYS[way].__name__:<9} {way:<21} {share:.1%}; for each kill, {each}", flush=True)


def loop_cost(options):
    rate = table()
    for _ in range(options.rounds):
        with trial(gpusafe, resumable=True) as run:
            run.launch_seconds()
            time.sleep(30)
        rate["gpusafe loop"].append(run.done["steps"] / run.done["seconds"])
        rate["its steps alone"].append(run.done["steps"] / run.done["step_seconds"])
    show("Throughput with no faults", "steps/s", rate, ["its steps alone"])


def stream_agreement(options):
    """Steps that do nothing, over a loader with a length and over a stream."""
    for ranks in (2, 4):
        timed, seconds = gpu_task("workload:time_empty_steps", workers=ranks, gpus_per_worker=0), table()
        for _ in range(options.rounds):
            for way, took in in_a_flow(timed, GPUSafeTaskRunner()).items():
                seconds[way].append(took * 1e6)
        show(f"Time of an empty step on {ranks} ranks", "us", seconds, ["with a length"])


def snapshots(options):
    for ranks, same in ((1, True), (2, True), (2, False)):
        timed, seconds = gpu_task("large_state:time_snapshots", workers=ranks, gpus_per_worker=0), table()
        for _ in range(options.rounds):
            with tempfile.TemporaryDirectory() as folder:
                for way, took in in_a_flow(lambda: timed(same), GPUSafeTaskRunner(storage=folder)).items():  # noqa: B023
                    seconds[way].append(took)
        state = "the same state" if same else "different states"
        show(f"Time that a snapshot of 1 GB blocks {ranks} rank(s) with {state}", "s", seconds, ["plain"])
