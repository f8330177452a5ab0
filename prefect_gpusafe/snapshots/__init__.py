"""Decides when a rank takes a snapshot, and copies it to its node's memory and to the next node."""
