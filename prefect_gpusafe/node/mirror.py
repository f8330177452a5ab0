"""Keeps a script's folder in an object store between attempts. Runs in the checkpoint service."""

import shutil
from pathlib import Path

from ..checkpoints import storage
from ..checkpoints.writing import files_in
from ..messages import SCRIPT_FOLDER, Setup


def script_folder(setup: Setup) -> str:
    folder = setup.job.checkpoint_folder
    return f"{folder if storage.is_local(folder) else setup.scratch}/{SCRIPT_FOLDER}"


class Mirror:
    def __init__(self, setup: Setup) -> None:
        self._url, self._folder = f"{setup.job.checkpoint_folder}/{SCRIPT_FOLDER}", Path(script_folder(setup))
        self._pulled: dict[str, tuple[int, int]] | None = None  # None until the copy is whole

    def pull(self) -> None:
        if storage.is_local(self._url):
            self._folder.mkdir(exist_ok=True)
            return
        self._pulled = None
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        storage.download(self._url, storage.sizes(self._url), self._folder)
        self._pulled = self._stamps()

    def push(self) -> None:
        """Stores only what this node has changed, so that nodes do not undo each other's work."""
        if self._pulled is None:
            return
        stamps = self._stamps()
        for name, stamp in stamps.items():
            if self._pulled.get(name) != stamp:
                storage.upload(f"{self._url}/{name}", self._folder / name)
        for name in self._pulled.keys() - stamps.keys():
            storage.remove(f"{self._url}/{name}")
        self._pulled = stamps

    def _stamps(self) -> dict[str, tuple[int, int]]:
        return {name: (file.stat().st_size, file.stat().st_mtime_ns) for name, file in files_in(self._folder).items()}
