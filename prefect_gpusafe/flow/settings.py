"""Settings in Prefect's own style: PREFECT_GPUSAFE_* variables, or a [gpusafe] table in prefect.toml."""

from prefect.settings.base import PrefectBaseSettings, build_settings_config
from pydantic import Field


class Settings(PrefectBaseSettings):
    model_config = build_settings_config(("gpusafe",))

    address: str | None = Field(default=None, description="The Ray cluster to join.")
    storage: str | None = Field(default=None, description="The folder or URL for checkpoints.")
    wait_for_nodes: bool = Field(default=False, description="Wait for a cluster that is too small to grow.")
