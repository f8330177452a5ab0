"""The kinds of error, for every process."""

import difflib
from collections.abc import Iterable


class GPUSafeError(Exception):
    """The base of this package's errors. Where `retryable` is false, the task uses no retry."""

    retryable = False

    def __init__(self, message: str, *, retryable: bool | None = None) -> None:
        super().__init__(message)
        if retryable is not None:
            self.retryable = retryable


class PayloadError(GPUSafeError):
    """The target, its arguments or its result cannot travel between the flow and the ranks."""


class PlacementError(GPUSafeError):
    """The cluster cannot be reached, or cannot give what was asked."""


class DeviceError(GPUSafeError):
    """A GPU or its driver is unusable, or is not the one that was granted."""


class StorageError(GPUSafeError):
    """A checkpoint cannot be written or read."""


class RankError(GPUSafeError):
    """An attempt failed after its ranks were launched.

    `rank` is the first cause, or None if that is unknown. Where that rank raised, `remote_type` is
    the name of the exception's class and `remote_traceback` is its traceback.
    """

    retryable = True

    def __init__(
        self,
        message: str,
        *,
        rank: int | None = None,
        remote_type: str | None = None,
        remote_traceback: str | None = None,
        retryable: bool | None = None,
    ) -> None:
        super().__init__(message, retryable=retryable)
        self.rank = rank
        self.remote_type = remote_type
        self.remote_traceback = remote_traceback


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest known name, or nothing if none is near."""
    return "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(wrong, list(known), n=1))


def plural(noun: str, count: float) -> str:
    return noun if count == 1 else f"{noun}es" if noun.endswith("ch") else f"{noun}s"
