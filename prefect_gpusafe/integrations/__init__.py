"""Callbacks for training frameworks. They run in the ranks, and each needs its extra."""
