"""Captures and restores the objects of a training: its tensors, modules, optimizers and random state."""
