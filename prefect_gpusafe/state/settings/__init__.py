"""Lets the settings that the code has changed since a save win over the restore, which brings back the old ones.

A *setting* is a plain value in an optimizer's group, or in the attributes of a scheduler or another given object, as
the code has made it. Each has a name that reads well in a sentence. A module has one, for which of its parameters
train. A loop's block may go on making those of its optimizers and schedulers until its first iterator, in its *set-up*,
and may assign them anew above a later iterator, for a *phase*.
"""

from .overriding import Settings
from .phases import Phases
from .set_up import SetUp

__all__ = ["Phases", "SetUp", "Settings"]
