"""Judges a training whose weights the package cannot see by the last loss that it has reported. Pure."""

import math
import re
from collections.abc import Mapping

from ..common.metrics import Value, values_of
from ..errors import RankError
from ..protocol.messages import Event, Reports, Saved, StepDigested
from . import events

_OF_A_VALIDATION = re.compile("val|test", re.I)


class LastLoss:
    """A sink. A validation's loss counts only where there is no other, since an empty one gives NaN too."""

    def __init__(self) -> None:
        self._not_finite: dict[bool, dict[int, str | None]] = {}  # by whether it is a validation's, and by rank
        self._weights_were_checked = False

    def __call__(self, event: Event) -> None:
        match event:
            case events.Launching(offered=offered, fit_id=fit_id):
                self._not_finite, self._weights_were_checked = {}, bool(offered and fit_id)
                self._note(0, offered.metrics if offered else {})
            case Reports(rank, items):
                for _, _, metrics in items:
                    self._note(rank, values_of(metrics))
            case StepDigested():
                self._weights_were_checked = True
            case Saved(marker) if not self._not_finite:
                self._note(0, marker.part.metrics)

    def require_finite(self) -> None:
        by_rank = self._not_finite.get(False) or self._not_finite.get(True, {})
        for rank, name in () if self._weights_were_checked else sorted(by_rank.items()):
            if name:
                raise RankError(
                    f"The training has ended with a loss that is not finite: rank {rank} last reported {name}. Lower "
                    'the learning rate, or check the data. With on_nan="ignore", the task succeeds all the same.',
                    rank=rank,
                    retryable=False,
                )

    def _note(self, rank: int, metrics: Mapping[str, Value]) -> None:
        found: dict[bool, str | None] = {}
        for name, value in metrics.items():
            if isinstance(value, float) and "loss" in name.lower() and not re.search("best|min|scale", name, re.I):
                kind = bool(_OF_A_VALIDATION.search(name))
                found[kind] = found.get(kind) or (None if math.isfinite(value) else f"{name}={value}")
        for kind, name_and_value in found.items():
            self._not_finite.setdefault(kind, {})[rank] = name_and_value
