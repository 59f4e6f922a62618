"""What a model's replica asks of Ray."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from exserve.config.base import Config
from exserve.config.layout import KeysOf
from exserve.config.values import AS_MEMORY, AS_NUMBER, Name

_KEPT_WHOLE = AfterValidator(lambda amount: int(amount) if amount.is_integer() else amount)
Amount = Annotated[float, Field(ge=0), AS_NUMBER, _KEPT_WHOLE]


class _ActorOptions(Config):
    """The options that Serve allows a replica. Ray checks what is inside the last three."""

    num_cpus: Amount | None = None
    num_gpus: Amount | None = None
    memory: Annotated[float, Field(ge=0), AS_MEMORY, _KEPT_WHOLE] | None = None
    accelerator_type: Name | None = None
    resources: dict[str, Amount] | None = None
    runtime_env: Any = None
    label_selector: Any = None
    fallback_strategy: Any = None


def _checked(options: Any) -> dict[str, Any]:
    return {key: value for key, value in _ActorOptions.model_validate(options) if value is not None}


ActorOptions = Annotated[dict[str, Any], BeforeValidator(_checked), KeysOf(_ActorOptions)]
