"""Settings in Prefect's own style: PREFECT_GPUSAFE_* variables, or a [gpusafe] table in prefect.toml."""

import os

from prefect.context import FlowRunContext
from prefect.settings import get_current_settings
from prefect.settings.base import PrefectBaseSettings, build_settings_config
from pydantic import Field

from .checkpoints.storage import normalize


class Settings(PrefectBaseSettings):
    model_config = build_settings_config(("gpusafe",))

    address: str | None = Field(default=None, description="The Ray cluster to join.")
    storage: str | None = Field(default=None, description="The folder or URL for checkpoints.")
    wait_for_nodes: bool = Field(default=False, description="Wait for a cluster that is too small to grow.")


def choose_storage(given: str | os.PathLike[str] | None) -> str:
    of_runner = getattr(getattr(FlowRunContext.get(), "task_runner", None), "storage", None)
    return normalize(given or of_runner or Settings().storage or get_current_settings().home / "gpusafe")
