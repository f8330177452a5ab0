"""Several Ray nodes on this machine, each with one of its GPUs."""

import contextlib
import os
from unittest import mock

import psutil
from ray.cluster_utils import Cluster


class RayNodes(contextlib.AbstractContextManager):
    """The head has neither a GPU nor a rank."""

    def __init__(self, count):
        head = {"num_cpus": 1, "num_gpus": 0, "include_dashboard": False, "object_store_memory": 10**8}
        self._cluster, self._nodes = Cluster(initialize_head=True, head_node_args=head), {}
        self.address = self._cluster.address
        for gpu in range(count):
            self.add(gpu)

    def __exit__(self, *_):
        self._cluster.shutdown()

    def add(self, gpu):
        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=str(gpu), BENCHMARK_NODE=f"{os.getpid()} {gpu}"):
            self._nodes[gpu] = self._cluster.add_node(wait=False, num_cpus=2, num_gpus=1, object_store_memory=10**8)

    def kill_node_of(self, pid):
        """Ends all of that node's processes at once, as a power cut does. Returns its GPU."""
        mark = psutil.Process(pid).environ()["BENCHMARK_NODE"]
        everything = psutil.process_iter(["environ"])
        doomed = [process for process in everything if (process.info["environ"] or {}).get("BENCHMARK_NODE") == mark]
        for end in (psutil.Process.suspend, psutil.Process.kill):
            for process in doomed:
                with contextlib.suppress(psutil.NoSuchProcess):
                    end(process)
        self._cluster.worker_nodes.remove(self._nodes.pop(gpu := int(mark.split()[1])))
        return gpu
