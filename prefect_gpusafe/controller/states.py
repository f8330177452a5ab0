"""The states of a controller. Only a state that has a gang holds a reservation.

Idle -> Placing -> SettingUp -> Running -> Holding -> CheckingHealth -> Running ...

Any state goes to Idle when the reservation is given back.
"""

from dataclasses import dataclass

from .gang import Gang


@dataclass(frozen=True)
class Idle:
    """No attempt is under way, and the next one must be placed."""


@dataclass(frozen=True)
class Placing:
    """An attempt waits for a reservation."""


@dataclass(frozen=True)
class Reserved:
    gang: Gang


class SettingUp(Reserved):
    """The nodes finalize their masks, and start their launchers."""


class Running(Reserved):
    """The ranks run, or are being ended."""


class Holding(Reserved):
    """No attempt is under way, and the next one may use the last one's launchers."""


class CheckingHealth(Reserved):
    """An attempt finds out whether the last one's nodes and GPUs are still usable."""


State = Idle | Placing | SettingUp | Running | Holding | CheckingHealth
