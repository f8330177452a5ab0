"""How to look into each kind of object that a variable may hold, how to change one in place, and how to make one.

An object has *members*, each under a key: ".name" for an attribute, `(key,)` for an item, and a word for anything else.
"""

import random

import numpy as np
import torch

from .base import KINDS, Attributes, Codes, Kind, Members, View
from .containers import Entries, Items, Tuples, has_plain_keys
from .functions import Bound, Classes, Functions, InnerFunctions, Named
from .training import Arrays, Generators, Loaders, Modules, StandIns, Stateful, Tensors

__all__ = [
    "KINDS",
    "Attributes",
    "Codes",
    "Functions",
    "Kind",
    "Members",
    "Modules",
    "Tensors",
    "View",
    "has_plain_keys",
]

# Stored records name each kind, so the names must stay.
HANDLE = Kind("handle")
OBJECT, LIBRARY_OBJECT = Attributes("object"), Attributes("library's object", only_public=True)
MODULE, LIBRARY_MODULE = Modules("module"), Modules("library's module", only_public=True)
STATEFUL, LOADER = Stateful("stateful", only_public=True), Loaders("loader", only_public=True)
ITEMS, TUPLE, ENTRIES = Items("items"), Tuples("tuple"), Entries("entries")
RANDOM, TENSOR, ARRAY = Generators("random generator"), Tensors("tensor"), Arrays("array")
NAMED, CLASS, FUNCTION, BOUND = Named("named"), Classes("class"), Functions("function"), Bound("bound")
INNER_FUNCTION, STAND_IN = InnerFunctions("inner function"), StandIns("stand-in")
RANDOM_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
