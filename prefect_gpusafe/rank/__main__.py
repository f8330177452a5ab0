"""The entry of a rank that was exec'ed instead of forked: python -m prefect_gpusafe.rank FILE TITLE..."""

import pickle
import sys
from pathlib import Path

from .bootstrap import main

if __name__ == "__main__":
    main(pickle.loads(Path(sys.argv[1]).read_bytes()))
