"""Settings in Prefect's own style: PREFECT_GPUSAFE_* variables, or a [gpusafe] table in prefect.toml."""

from prefect.context import FlowRunContext
from prefect.settings import get_current_settings
from prefect.settings.base import PrefectBaseSettings, build_settings_config
from pydantic import Field

from .storage_blocks import Storage, resolve


class Settings(PrefectBaseSettings):
    model_config = build_settings_config(("gpusafe",))

    address: str | None = Field(default=None, description="The Ray cluster to join.")
    storage: str | None = Field(default=None, description="The folder, URL or block slug for checkpoints.")
    wait_for_nodes: bool = Field(default=False, description="Wait for a cluster that is too small to grow.")
    storage_outlives_container: bool = Field(default=False, description="The flow's container is kept for its retries.")


def given_storage(given: Storage | None) -> Storage:
    of_runner = getattr(getattr(FlowRunContext.get(), "task_runner", None), "storage", None)
    return given or of_runner or Settings().storage or get_current_settings().home / "gpusafe"


def choose_storage(given: Storage | None) -> str:
    return resolve(given_storage(given))
