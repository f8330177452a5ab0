"""What snapshots of device tensors cost, and how much work they keep. Each function is one part of the benchmark."""

import concurrent.futures
import pickle
import random
import statistics
import time

import torch.distributed as dist
from launchers import gpusafe, in_a_flow, torchrun, trial

from prefect_gpusafe import gpu_task
from prefect_gpusafe.rank.peers import Peers

KILL_SECONDS = 30


def model(options):
    cycles = in_a_flow(lambda: gpu_task("gpu_state:cycles_per_second")())
    sizes = {"megabytes": options.gpu_megabytes, "step_seconds": options.step_seconds}
    return sizes | {"module": "gpu_state", "cycles_per_second": cycles, "ranks": options.gpus}


def gpu_cost(options):
    """Steps a second with the loop and without any saving, after the first few steps."""
    config = model(options)
    print(f"\nCost of the loop with no faults, with {options.gpu_megabytes} MiB of state on each GPU")
    for waits, host in ((False, "reads each loss a step later"), (True, "waits for each step")):
        rates = {}
        for way in ("without_saving", "with_loop"):
            with trial(gpusafe, way=way, waits=waits, **config) as run:
                run.launch_seconds()
                time.sleep(10 * options.step_seconds)
                rates[way] = run.steps_per_second(40 * options.step_seconds)
        print(f"  The host {host}: {rates['without_saving'] / rates['with_loop'] - 1:.2%}", flush=True)


def gpu_kills(options):
    """One round. A kill falls at a seeded moment in the first 20 s of every 30, the same for each way."""
    config, step_seconds, wastes = model(options), options.step_seconds, {}
    print(
        f"\nShare of {options.seconds} s that ends as training progress, with {options.gpu_megabytes} MiB on each GPU"
    )
    ways = [(gpusafe, "with_loop", None), *((torchrun, "with_async_save", every) for every in options.every)]
    for launcher, way, every in ways:
        draw, lost, restarts = random.Random(options.seed), [], []
        moments = [start + draw.uniform(5, 20) for start in range(0, options.seconds, KILL_SECONDS)]
        with trial(launcher, way=way, every=every, waits=False, **config) as run:
            run.launch_seconds()
            first, began = run.steps()
            for moment in moments:
                time.sleep(max(0, began + moment - time.time()))
                (reached, reached_at), killed = run.steps(), run.kill_a_rank()
                restarts.append(run.first_step_after(killed) - step_seconds)
                lost.append(reached + (killed - reached_at) / step_seconds + 1 - run.events("first")[-1]["step"])
            time.sleep(max(0, began + options.seconds - time.time()))
            last, ended = run.steps()
        wastes[every] = 1 - (last - first) * step_seconds / (ended - began)
        name = f"{launcher.__name__} {way}" + (f" every {every}" if every else "")
        each = f"{statistics.mean(restarts):.2f} s to restart and {statistics.mean(lost):.2f} steps redone"
        print(f"  {name:<34} {1 - wastes[every]:.1%}; for each kill, {each} (at most {max(lost):.2f})", flush=True)
    if best := min((waste for every, waste in wastes.items() if every), default=None):
        print(f"  The loop wastes {wastes[None] / best:.2f} times as much as the best of the others.")


def many_peers(options):
    """Threads stand for ranks, which agree on 1,296 common tensors through a real store, as for a snapshot."""
    store, digests = (
        dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False),
        set(range(2**63, 2**63 + 1296)),
    )

    class Counted(Peers):
        moved = 0

        def _send(self, name, value):
            self.moved += len(pickle.dumps(value))
            super()._send(name, value)

        def _receive(self, name):
            self.moved += len(pickle.dumps(value := super()._receive(name)))
            return value

    print("\nAgreeing on the common tensors of a snapshot")
    for ranks in (8, 64, 512):
        group = [Counted(rank, ranks, 600) for rank in range(ranks)]
        for peer in group:
            peer._store = dist.PrefixStore(str(ranks), dist.TCPStore("127.0.0.1", store.port))
        with concurrent.futures.ThreadPoolExecutor(ranks) as pool:
            began = time.perf_counter()
            assert all(
                common == digests for common in pool.map(lambda peer: peer.reduce(digests, set.intersection), group)
            )
        seconds, most = time.perf_counter() - began, max(peer.moved for peer in group)
        print(f"  {ranks:>3} ranks: at most {most / 1000:.0f} kB to and from a rank, {seconds:.2f} s in one process")
