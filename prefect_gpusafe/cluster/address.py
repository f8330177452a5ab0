"""Chooses the Ray cluster, for a flow and for the command alike. It does not import Ray."""

import os
from collections.abc import Callable


def cluster_to_join(given: str | None, configured: Callable[[], str | None]) -> str | None:
    """Returns the given address, or else that of the settings, or else RAY_ADDRESS. None means an embedded Ray."""
    chosen = ((given or "").strip() or configured() or os.environ.get("RAY_ADDRESS", "")).strip()
    return None if chosen in ("", "local") else chosen
