"""What defines a GPU task, in every process: its options, its target, and the payload of a call."""
