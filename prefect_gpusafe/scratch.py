"""The private temporary folder of a node, or of any other process."""

import functools
import os
import tempfile

SCRATCH_VARIABLE = "PREFECT_GPUSAFE_SCRATCH"


def process_scratch() -> str:
    """A private folder that gets removed: the node's in a gang, else one for the life of this process."""
    return os.environ.get(SCRATCH_VARIABLE) or _own_scratch().name


@functools.cache
def _own_scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="gpusafe-")
