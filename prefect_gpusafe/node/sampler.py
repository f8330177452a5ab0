"""Samples a node's GPUs and memory in a thread of the agent, so that a hung driver holds up nothing else."""

import threading
import time
from collections import deque
from collections.abc import Iterator

from ..devices.gpu import Reading
from ..host_memory import available_memory
from ..messages import NodeLoad

FIRST_SECONDS, LATER_SECONDS = 1, 5  # between samples: a short task gets some too
WARM_UP_SECONDS = 120


class Sampler:
    def __init__(self, node: str, readings: Iterator[dict[str, Reading]]) -> None:
        self._node, self._readings = node, readings
        self._samples: deque[NodeLoad] = deque(maxlen=100)
        self._closed = threading.Event()
        threading.Thread(target=self._sample, name="gpusafe-sampler", daemon=True).start()

    def take(self) -> list[NodeLoad]:
        return [self._samples.popleft() for _ in range(len(self._samples))]

    def close(self) -> None:
        self._closed.set()

    def _sample(self) -> None:
        began = time.monotonic()
        while not self._closed.wait(FIRST_SECONDS if time.monotonic() < began + WARM_UP_SECONDS else LATER_SECONDS):
            self._samples.append(NodeLoad(self._node, available_memory(), next(self._readings, {})))
