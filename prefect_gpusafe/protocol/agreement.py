"""Finds a step at which all ranks can do the same thing, since none has passed it. Pure."""

from collections.abc import Collection

from .messages import Ack, ActAt, Action, Ask, Command


class Agreements:
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._open: dict[Action, dict[int, Ack]] = {}

    @property
    def any_open(self) -> bool:
        return bool(self._open)

    def ask(self, action: Action) -> list[Command]:
        if action in self._open:
            return []
        self._open[action] = {}
        return [Ask(action)]

    def record(self, ack: Ack) -> None:
        if ack.action in self._open:
            self._open[ack.action][ack.rank] = ack

    def settle(self, gone: Collection[int]) -> list[tuple[ActAt, list[Ack]]]:
        """Closes and returns the agreements that every rank has answered, unless it is gone."""
        settled = []
        for action, acks in list(self._open.items()):
            if len(acks.keys() | set(gone)) == self._ranks:
                del self._open[action]
                poll = max((ack.polls for ack in acks.values()), default=0) + 1
                call = max((ack.calls for ack in acks.values()), default=0) + 1
                settled.append((ActAt(action, poll, call), list(acks.values())))
        return settled
