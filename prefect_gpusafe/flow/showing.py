"""Shows this process's gangs on the boards, and answers the questions that are left there."""

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

from prefect.settings import get_current_settings

from ..cluster.cluster import cluster_board
from ..cluster.connection import LINK, Connection
from ..common.timeouts import TIMEOUTS
from ..controller.inspection import Inspector
from ..protocol.board import Board
from ..protocol.messages import Profile, ShowStacks

logger = logging.getLogger("prefect.gpusafe")


class _Display:
    """One board, and a thread that tends it while there are gangs. No training waits for it, or fails with it."""

    def __init__(self, board: Board, is_reachable: Callable[[], bool]) -> None:
        self._board, self._is_reachable = board, is_reachable
        self._name = secrets.token_hex(8)
        self._inspectors: dict[str, Inspector] = {}  # by task run
        self._leaving: set[str] = set()
        self._asked: dict[str, str] = {}  # the task run of each request that was found on this board
        self._changed = threading.Condition()
        self._has_news = False

    @contextlib.contextmanager
    def showing(self, inspector: Inspector) -> Iterator[None]:
        run = inspector.status.task_run_id
        with self._changed:
            if not self._inspectors:  # The thread ends when it has removed the last one.
                threading.Thread(target=self._tend, name="gpusafe-board", daemon=True).start()
            self._inspectors[run], self._has_news = inspector, True
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._leaving.add(run)
                self._has_news = True
                self._changed.notify_all()
                self._changed.wait_for(lambda: run not in self._leaving, TIMEOUTS.board_interval)

    def _tend(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._has_news, TIMEOUTS.board_interval)
                inspectors, leaving, self._has_news = dict(self._inspectors), set(self._leaving), False
            try:
                if self._is_reachable():
                    self._update(inspectors, leaving)
            except Exception:  # Ray's errors have no common base.
                logger.debug("The gangs were not shown for `prefect-gpusafe ps`.", exc_info=True)
            with self._changed:
                self._inspectors = {run: inspector for run, inspector in self._inspectors.items() if run not in leaving}
                self._leaving -= leaving
                self._changed.notify_all()
                if not self._inspectors:
                    return

    def _update(self, inspectors: dict[str, Inspector], leaving: set[str]) -> None:
        for name, request in self._board.requests.read().items():
            if inspector := inspectors.get(request["task_run_id"]):
                self._board.requests.delete(name)
                self._asked[name], profile = request["task_run_id"], request.get("profile")
                with inspector.lock:
                    inspector.ask(Profile(name, profile["rank"], profile["steps"]) if profile else ShowStacks(name))
        gangs = []
        for run, inspector in inspectors.items():
            with inspector.lock:
                requests = [name for name, asked in self._asked.items() if asked == run]
                answers = inspector.take_answers(requests, is_last=run in leaving)
                gangs += [] if run in leaving else [asdict(inspector.status)]
            for name, answer in answers.items():
                del self._asked[name]
                self._board.answers.put(name, answer | {"time": time.time()})
        self._board.show(self._name, gangs)


_of_cluster = _Display(cluster_board(), lambda: LINK.holds(LINK.generation))
_of_homes: dict[Path, _Display] = {}


@contextlib.contextmanager
def showing(inspector: Inspector, connection: Connection) -> Iterator[None]:
    """Nobody else can join an embedded Ray, so its gangs are only on this machine's board."""
    home = get_current_settings().home
    of_home = _of_homes.setdefault(home, _Display(Board.in_home(home), lambda: True))
    with (
        of_home.showing(inspector),
        contextlib.nullcontext() if connection.embedded else _of_cluster.showing(inspector),
    ):
        yield
