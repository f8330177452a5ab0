"""Spells out AMD's mask in the way that Ray needs. It must be done before Ray is imported."""

import os


def spell_out_for_ray() -> None:
    """Slurm sets only ROCR's mask, and importing Ray then raises. The added mask shows the same cards."""
    if (rocr := os.environ.get("ROCR_VISIBLE_DEVICES")) is not None:
        all_of_them = ",".join(str(index) for index, entry in enumerate(rocr.split(",")) if entry.strip())
        os.environ.setdefault("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", all_of_them))
