"""Writes files that no reader sees half of, and stands in for whatever delivers a team's new data each day.

The data is the copy in scikit-learn of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, 1998, CC BY 4.0).
"""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

PARTITIONS, ON_THE_FIRST_NIGHT = 12, 9


@contextlib.contextmanager
def written_whole(file: Path) -> Iterator[Path]:
    """Yields a draft, which takes the file's place once it is on the disk."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{uuid.uuid4()}.draft")
    yield draft
    with draft.open("rb") as written:
        os.fsync(written.fileno())
    draft.replace(file)


def deliver(data: Path, night: str) -> Path:
    """Adds one partition for each night, until the digits run out. The held-out ones are fixed, so nights compare."""
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    (data / "nights").mkdir(parents=True, exist_ok=True)
    (data / "nights" / night).touch()
    digits = load_digits()
    training, held_out = train_test_split(
        range(len(digits.data)), test_size=0.2, stratify=digits.target, random_state=0
    )
    parts = np.array_split(training, PARTITIONS)[: ON_THE_FIRST_NIGHT - 1 + len(os.listdir(data / "nights"))]
    for name, rows in ({"held-out": held_out} | {f"part-{day:02}": part for day, part in enumerate(parts)}).items():
        if not (data / f"{name}.parquet").exists():
            with written_whole(data / f"{name}.parquet") as draft:
                columns = {"id": rows, "pixels": list(digits.data[rows] / 16), "label": digits.target[rows]}
                pq.write_table(pa.table(columns), draft)
    return data
