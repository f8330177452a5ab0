"""Connects a Lightning Trainer to its GPU task.

trainer = Trainer(**trainer_options(), callbacks=[GPUSafeCallback()])
trainer.fit(model, ckpt_path=resume_path())
"""

from lightning.pytorch.callbacks import Checkpoint

from .lightning_callback import CallbackHooks, resume_path, trainer_options

__all__ = ["GPUSafeCallback", "resume_path", "trainer_options"]


class GPUSafeCallback(CallbackHooks, Checkpoint):
    """Reports metrics and progress, commits a checkpoint after each epoch, and saves when it is asked to stop.

    As a checkpoint callback, it takes the place of the default ModelCheckpoint.

    Args:
        every_n_steps: Also commit after this many optimizer steps.
    """
