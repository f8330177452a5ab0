"""What the flow asks of a task run while it trains. Other threads set these, and the controller looks at them."""

import math
import threading
import time
from collections import deque
from dataclasses import dataclass, field

from ..messages import Command


class Stop:
    """A cancellation or a timeout. The ranks get their grace, within the time that is left."""

    def __init__(self) -> None:
        self.requested = threading.Event()
        self.end_by = math.inf  # on the monotonic clock

    def request(self, seconds_left: float = math.inf) -> None:
        self.end_by = min(self.end_by, time.monotonic() + seconds_left)
        self.requested.set()


class SaveRequests:
    """Counted, so that a signal handler can make one without a lock, and every task run sees it."""

    count = 0


@dataclass
class Requests:
    stops: tuple[Stop, ...] = ()
    finish: threading.Event = field(default_factory=threading.Event)  # stop at the next step, and succeed
    commands: deque[Command] = field(default_factory=deque)  # of a person who looks into the running ranks

    def stopped(self) -> bool:
        return any(stop.requested.is_set() for stop in self.stops)

    def seconds_left(self) -> float:
        return min((stop.end_by for stop in self.stops), default=math.inf) - time.monotonic()
