"""A state at one moment, as a tree of small values and the tensors that it refers to."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..rank.modes import default_modes
from . import pickling


@dataclass
class Captured:
    """The tensors are views of the live ones, or for a sharded one of this rank's shard."""

    references: pickling.References
    tree: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    keys_of: dict[str, list[str]] = field(default_factory=dict)  # by part
    optimized: set[str] = field(default_factory=set)  # the keys of the tensors that an optimizer's step changes
    of_weights: set[str] = field(default_factory=set)  # the keys of the parts that hold trained weights
    # These tensors are not saved. Each comes with its checksums.
    frozen: list[tuple[torch.Tensor, tuple[int, ...]]] = field(default_factory=list)

    @default_modes()
    def pickle_tree(self, **more: Any) -> Callable[[], bytes]:
        """Returns a function that gives the bytes of the tree's file, with the tree as it is now."""
        return pickling.start_save(self.tree | more, self.references)
