"""What snapshots of device tensors cost, and how much work they keep. Each function is one part of the benchmark."""

import concurrent.futures
import contextlib
import os
import pickle
import random
import statistics
import threading
import time
from collections import Counter
from pathlib import Path

import psutil
import torch.distributed as dist
from launchers import QUIET_RAY, Trial, gpusafe, in_a_flow, ray_train, torchrun, trial
from ray_nodes import RayNodes

from prefect_gpusafe import GPUSafeTaskRunner, gpu_task
from prefect_gpusafe.checkpoints.snapshots import read_header
from prefect_gpusafe.rank import rendezvous
from prefect_gpusafe.rank.links import Link
from prefect_gpusafe.rank.peers import Peers

KILL_SECONDS, LOSS_SECONDS = 30, 75
SETTLING_SECONDS, WATCHED_SECONDS = 20, 20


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


def first_kill(options):
    """The finished steps that a first kill would lose. Before any failure, the loop spends least on snapshots."""
    config = model(options) | {"waits": True}
    tiny = {"way": "tiny_ddp", "step_seconds": 0.25}
    print("\nFinished steps that a first kill loses, when the host waits for each step")
    pairs = [({"way": "with_loop"}, {"way": "without_saving"})]
    pairs += [(tiny | {"ranks": ranks}, tiny | {"ranks": ranks, "saves": False}) for ranks in (2, 3)]
    for saving, plain in pairs:
        with trial(gpusafe, **config | plain) as run:
            run.launch_seconds()
            time.sleep(3)
            plain_rate = run.steps_per_second(WATCHED_SECONDS)
        with trial(gpusafe, **config | saving) as run:
            run.launch_seconds()
            time.sleep(SETTLING_SECONDS)  # The first snapshots cost more, and the schedule remembers them.
            cost = plain_rate / run.steps_per_second(WATCHED_SECONDS) - 1
            headers, ended, lost = header_files(run.last_rank()), time.time() + WATCHED_SECONDS, []
            while time.time() < ended:
                lost.append(-newest_snapshot(headers, run.ranks) + run.steps()[0])
                time.sleep(0.03)
        figures = f"{statistics.mean(lost):.1f} on average, and at most {max(lost):.0f}, at a cost of {cost:.2%}"
        shares = ", ".join(f"{steps:.0f} for {count / len(lost):.1%}" for steps, count in sorted(Counter(lost).items()))
        print(f"  {saving['way']:<10} on {run.ranks} ranks: {figures} ({shares} of the time)", flush=True)


def header_files(rank):
    """Returns those of the snapshot memory that this process's launcher holds."""
    found = []
    for file in Path(f"/proc/{psutil.Process(rank).ppid()}/fd").iterdir():
        with contextlib.suppress(OSError):  # The launcher has closed it meanwhile.
            found += [file] if "gpusafe-snapshot" in os.readlink(file) else []
    return found


def newest_snapshot(headers, ranks):
    """Returns the step of the newest snapshot that is whole."""
    steps = Counter()
    for file in headers:
        with contextlib.suppress(EOFError, pickle.UnpicklingError):  # A header is being rewritten.
            if header := read_header(file):
                steps[header.part.step] += 1
    return max((step for step, count in steps.items() if count >= ranks), default=0)


def gpu_kills(options):
    """One round. A kill falls at a seeded moment in the first 20 s of every 30, the same for each way."""
    ways = [(gpusafe, "with_loop", None), *((torchrun, "with_async_save", every) for every in options.every)]
    work_kept(options, model(options), ways, KILL_SECONDS, Trial.kill_a_rank, lambda: None)


def lost_node(options):
    """Each rank has a node, and one node is spare. A lost node is started again once the training goes on."""
    with RayNodes(options.gpus + 1) as nodes, GPUSafeTaskRunner(nodes.address, QUIET_RAY):
        free = []

        def lose_a_node(run):
            free.append(nodes.kill_node_of(run.last_rank()))
            return time.time()

        ways = [(gpusafe, "with_loop", None), *((ray_train, "saving", every) for every in options.every)]
        config = model(options) | {"same": True}
        work_kept(options, config, ways, LOSS_SECONDS, lose_a_node, lambda: nodes.add(free.pop()))


def work_kept(options, config, ways, period, strike, mend):
    step_seconds, wastes = options.step_seconds, {}
    print(
        f"\nShare of {options.seconds} s that ends as training progress, with {options.gpu_megabytes} MiB on each GPU"
    )
    for launcher, way, every in ways:
        draw, lost, restarts = random.Random(options.seed), [], []
        moments = [start + draw.uniform(5, 20) for start in range(0, options.seconds, period)]
        with trial(launcher, way=way, every=every, waits=False, **config) as run:
            run.launch_seconds()
            first, began = run.steps()
            for moment in moments:
                time.sleep(max(0, began + moment - time.time()))
                (reached, reached_at), killed = run.steps(), strike(run)
                restarts.append(run.first_step_after(killed) - step_seconds)
                lost.append(reached + (killed - reached_at) / step_seconds + 1 - run.events("first")[-1]["step"])
                mend()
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

    rendezvous._of_launcher = rendezvous.Address("127.0.0.1", store.port)
    moved, send, receive = Counter(), Link.send, Link.receive

    def counted(value):
        moved[threading.get_ident()] += len(pickle.dumps(value))
        return value

    Link.send, Link.receive = lambda link, value: send(link, counted(value)), lambda link: counted(receive(link))

    print("\nAgreeing on the common tensors of a snapshot")
    for ranks in (8, 64, 512):
        moved.clear()
        group = [Peers(rank, ranks, 600) for rank in range(ranks)]
        for peer in group:
            peer._store = dist.PrefixStore(str(ranks), dist.TCPStore("127.0.0.1", store.port))
        with concurrent.futures.ThreadPoolExecutor(ranks) as pool:
            began = time.perf_counter()
            assert all(
                common == digests for common in pool.map(lambda peer: peer.reduce(digests, set.intersection), group)
            )
        seconds, most = time.perf_counter() - began, max(moved.values())
        print(f"  {ranks:>3} ranks: at most {most / 1000:.0f} kB to and from a rank, {seconds:.2f} s in one process")
