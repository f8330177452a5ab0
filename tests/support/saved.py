"""Saves checkpoints as ranks do, without starting any."""

import tempfile
from pathlib import Path

from prefect_gpusafe.checkpoints import writing
from prefect_gpusafe.checkpoints.format import RankSave, checkpoint_name
from prefect_gpusafe.checkpoints.manager import CheckpointManager


class FakeRun:
    """A real checkpoint manager, with this object in the place of its ranks."""

    def __init__(self, folder, **options):
        self.warnings = []
        self.manager = CheckpointManager(str(folder), self.warnings.append, **options)
        self._writer = writing.Writer(str(folder))
        self._sequence = 0

    def __enter__(self):
        self.begin()
        return self

    def __exit__(self, *_):
        self.manager.close(None)

    def begin(self):
        self.attempt = self.manager.begin_attempt()
        return self.attempt.resume

    def save(self, step, files=None, *, writers=1, finished=None, fit_id=0, before_record=None, **metrics):
        """`finished` is the number of ranks that get as far as their marker. Returns the checkpoint's folder."""
        self._sequence += 1
        uri = f"{self.manager.folder}/{checkpoint_name(step, self.attempt.token, writers > 1, self._sequence)}"
        for rank in range(writers if finished is None else finished):
            with tempfile.TemporaryDirectory(dir=Path(self.manager.folder).parent) as staged:
                for name, text in ({f"state-{rank}": f"step {step}"} if files is None else files).items():
                    Path(staged, name).parent.mkdir(parents=True, exist_ok=True)
                    Path(staged, name).write_text(text)
                part = RankSave(uri, step, rank, writers, self.attempt.generation, self._sequence, metrics, fit_id)
                marker = self._writer.commit(part, Path(staged))
            if before_record:
                before_record(Path(uri))
            self.manager.record(marker)
        return Path(uri)
