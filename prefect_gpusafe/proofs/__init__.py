"""Looks for evidence that a training has gone wrong: in redone steps, in rehearsals and in its weights."""
