"""Measures this package and its peers in turn, and prints ratios with their spread: make benchmark"""

import argparse
import contextlib
import os
from pathlib import Path

os.environ |= {"PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL", "PYTHONPATH": str(Path(__file__).parent)}

from costs import cold_start, growth, nodes, overhead, sampling
from gpu_snapshots import first_kill, gpu_cost, gpu_kills, lost_node, many_peers
from kept_work import WAYS, kills, loop_cost, snapshots, stream_agreement
from launchers import QUIET_RAY
from many_ranks import many_ranks
from many_tensors import many_tensors
from peers import eight_ranks, heavy_import, ordinary, saves, throughput, two_ranks
from prefect.testing.utilities import prefect_test_harness
from ray_data import ray_data
from variables import variables

from prefect_gpusafe import GPUSafeTaskRunner

RAY = {"num_cpus": 8, **QUIET_RAY}
PARTS = [
    two_ranks,
    throughput,
    eight_ranks,
    heavy_import,
    saves,
    ordinary,
    gpu_cost,
    first_kill,
    gpu_kills,
    many_peers,
    many_tensors,
    many_ranks,
    kills,
    loop_cost,
    snapshots,
    stream_agreement,
    ray_data,
    variables,
    overhead,
    sampling,
    growth,
]
WITH_THEIR_OWN_RAY = [cold_start, nodes, lost_node]
PARTS += WITH_THEIR_OWN_RAY

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"by default, all of: {' '.join(part.__name__ for part in PARTS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=150, help="of the run with kills")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[512, 2048], help="of state, in that run")
    parser.add_argument("--ways", nargs="+", choices=WAYS, help="of saving, in that run")
    parser.add_argument("--seed", type=int, default=0, help="of the moments of its kills")
    parser.add_argument("--gpus", type=int, default=2, help="and ranks, in the parts with device tensors")
    parser.add_argument("--gpu-megabytes", type=int, default=12, help="of state on each GPU, in those parts")
    parser.add_argument("--step-seconds", type=float, default=0.6, help="in those parts")
    parser.add_argument("--every", type=int, nargs="*", default=[1, 2, 4], help="steps between async saves, to try")
    arguments = parser.parse_args()
    chosen = [{part.__name__: part for part in PARTS}[name] for name in arguments.parts] or PARTS
    with prefect_test_harness(server_startup_timeout=120):
        for part in chosen:
            with contextlib.nullcontext() if part in WITH_THEIR_OWN_RAY else GPUSafeTaskRunner(init_kwargs=RAY):
                part(arguments)
