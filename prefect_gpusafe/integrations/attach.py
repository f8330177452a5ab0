"""Gives a framework's Trainer the callback and its checkpoint, in code that does not know of this package."""

import functools
import importlib
import inspect
import os
import sys
from pathlib import Path
from typing import Any

from ..rank import current
from ..rank.importing import after_import


def attach(integration: str) -> None:
    """Hooks into the framework once the user's code has imported it."""
    if integration == "huggingface":
        after_import("transformers.trainer", _patch_huggingface)
    else:
        for package in ("lightning.pytorch", "pytorch_lightning"):
            after_import(f"{package}.trainer.trainer", functools.partial(_patch_lightning, package))


def _patch_huggingface() -> None:
    trainer_type = sys.modules["transformers.trainer"].Trainer
    train = trainer_type.train

    @functools.wraps(train)
    def train_with_callback(self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        from .huggingface import GPUSafeCallback, resume_path

        if not any(isinstance(callback, GPUSafeCallback) for callback in self.callback_handler.callbacks):
            self.add_callback(GPUSafeCallback())
        theirs = _unless_left_by_an_attempt(resume_from_checkpoint, self.args.output_dir)
        return train(self, resume_path() or theirs, *args, **kwargs)

    trainer_type.train = train_with_callback


def _unless_left_by_an_attempt(resume: Any, output_dir: str) -> Any:
    """A script may find a checkpoint by itself. One of this task run that was never committed may be torn."""
    from transformers.trainer_utils import get_last_checkpoint

    if resume is True:
        resume = get_last_checkpoint(output_dir) if os.path.isdir(output_dir) else None  # type: ignore[no-untyped-call]
    attempt = current.context_of(current.current_rank()).assignment.attempt
    if resume and attempt.number > 1 and Path(resume).resolve().is_relative_to(Path(output_dir).resolve()):
        return None if os.path.isdir(resume) and os.path.getmtime(resume) > attempt.first_launch else resume
    return resume


def _patch_lightning(package: str) -> None:
    trainer_type = sys.modules[f"{package}.trainer.trainer"].Trainer
    init, fit = trainer_type.__init__, trainer_type.fit

    @functools.wraps(init)
    def init_for_all_ranks(self: Any, **options: Any) -> None:
        from .lightning_callback import trainer_options

        defaults = inspect.signature(init).parameters
        for name, value in trainer_options().items():
            if options.get(name, defaults[name].default) == defaults[name].default:
                options[name] = value
        init(self, **options)

    @functools.wraps(fit)
    def fit_with_callback(self: Any, *args: Any, **kwargs: Any) -> Any:
        from .lightning_callback import CallbackHooks, resume_path

        if not any(isinstance(callback, CallbackHooks) for callback in self.callbacks):
            self.callbacks.append(_callback_type(package)())
        call = inspect.signature(fit).bind(self, *args, **kwargs)
        # The fit belongs to lr_find or the like.
        is_tuning = any(getattr(callback, "_early_exit", False) for callback in self.callbacks)
        if not is_tuning and (checkpoint := resume_path()):  # It may hold any of the script's hyperparameters.
            call.arguments.update(ckpt_path=checkpoint, weights_only=False)
        return fit(*call.args, **call.kwargs)

    trainer_type.__init__, trainer_type.fit = init_for_all_ranks, fit_with_callback


@functools.cache
def _callback_type(package: str) -> type:
    from .lightning_callback import CallbackHooks

    return type("GPUSafeCallback", (CallbackHooks, importlib.import_module(package).Callback), {})
