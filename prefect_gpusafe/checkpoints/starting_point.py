"""The checkpoint that `resume_from` has chosen. A task only reads it, and saves its own beside or apart from it."""

import hashlib
import os
from collections.abc import Collection
from dataclasses import replace

from ..errors import StorageError
from . import damage, storage
from .resume import Offer, plan_resume
from .stored import StoredCheckpoint, refuse_unknown_format, scan

MARK = "resume_from"  # among the parts of the call, in the marker of each checkpoint that descends from one


def locate(given: str, root: str) -> str:
    """The URI. A relative path may start at the storage, as `checkpoints list` shows it."""
    uri = storage.normalize(given)
    is_relative = storage.is_local(given) and not os.path.isabs(os.path.expanduser(given))
    return f"{root}/{given}" if is_relative and not os.path.exists(uri) else uri


def mark(uri: str | None) -> dict[str, str]:
    """It goes by the checkpoint's name, which stays when the storage is moved."""
    return {MARK: hashlib.sha256(os.fsencode(uri.rpartition("/")[2])).hexdigest()[:8]} if uri else {}


class StartingPoint:
    """With the chosen checkpoint come those with which the fits before it, or around it, had been left."""

    def __init__(self, uri: str) -> None:
        folder, _, name = uri.rpartition("/")
        listing = scan(folder)
        refuse_unknown_format([marker for marker in listing.unknown_format if marker.startswith(f"{uri}.")])
        self._uri = uri
        self._chosen = chosen = next((one for one in listing.stored if one.name == name and one.complete), None)
        self._earlier = [
            one
            for one in listing.stored
            if chosen and one.complete and one.order < chosen.order and one.line != chosen.line
        ]
        self._names = [one.name for one in listing.stored if one.complete and one.resumable]

    def is_origin_of(self, stored: StoredCheckpoint) -> bool:
        return mark(self._uri).items() <= stored.markers[0].part.call.items()

    @property
    def problem(self) -> str | None:
        """Why no task can start from it, as far as its markers show."""
        if not self._chosen:
            beside = f" The newest beside it are {', '.join(self._names[:3])}." if self._names else ""
            return (
                f"resume_from names {self._uri}, where there is no whole checkpoint.{beside} Give one that "
                "list_checkpoints() returns, or a folder that `prefect-gpusafe checkpoints list` shows."
            )
        if not self._chosen.resumable:
            return (
                f"resume_from names {self._uri}, from which the loop cannot go on: gradients were pending at that "
                "save, or the state changed again within its step. Choose another, or load its weights by hand."
            )
        return None

    def offers(self, own_lines: Collection[int], verify: damage.Check) -> dict[int, Offer]:
        """For the lines in which the task has nothing of its own yet."""
        if not self._chosen:
            return {}
        plan = plan_resume([one for one in (self._chosen, *self._earlier) if one.line not in own_lines], (), verify)
        for uri, problem in plan.damaged:
            raise StorageError(f"resume_from needs {uri}, which is damaged: {problem}. Choose another checkpoint.")
        return {
            line: replace(offer, is_chosen=offer.checkpoint.uri == self._chosen.uri)
            for line, offer in plan.offers.items()
        }
