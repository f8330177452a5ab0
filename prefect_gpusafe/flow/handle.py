"""What a task run and its future share."""

import threading
from dataclasses import dataclass, field
from typing import Self

from ..controller.usage.monitor import UsageMonitor
from .call import Call
from .metric_log import MetricLog


@dataclass
class Handle:
    usage: UsageMonitor
    metrics: MetricLog = field(default_factory=MetricLog)
    finish: threading.Event = field(default_factory=threading.Event)

    @classmethod
    def for_call(cls, call: Call) -> Self:
        return cls(UsageMonitor(resumes_by_itself=call.target.has_folder))
