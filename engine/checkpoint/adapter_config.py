"""A PEFT adapter's files, and what its config says."""

import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Self, TypeVar

from pydantic import Field, PositiveInt

from exserve.engine.checkpoint.settings import Settings, parse, read_json
from exserve.errors import ModelLoadError

CONFIG_NAME = "adapter_config.json"
WEIGHTS_NAME = "adapter_model.safetensors"
MERGE_IT = "merge it into the model, and serve the result"

_T = TypeVar("_T")

# Settings under which an adapter does more than add `scale * B @ A` to a matrix.
_VARIANTS = {
    "use_dora": f"it is DoRA, and only plain LoRA is served; {MERGE_IT}",
    "use_qalora": "it is QA-LoRA, and only plain LoRA is served; train it without use_qalora",
    "use_bdlora": f"it is block-diagonal, and only plain LoRA is served; {MERGE_IT}",
    "kasa_config": f"it is KaSA, and only plain LoRA is served; {MERGE_IT}",
    "layer_replication": f"it repeats layers of the model (layer_replication); {MERGE_IT}",
    "target_parameters": f"it adapts bare parameters (target_parameters); {MERGE_IT}",
    "alora_invocation_tokens": "it is an activated LoRA; train it without alora_invocation_tokens",
    "arrow_config": "it routes between other adapters (arrow_config); serve those instead",
}
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "astra", "lora_ga")


class AdapterConfig(Settings):
    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] = Field(default_factory=dict)
    alpha_pattern: dict[str, float] = Field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        content = read_json(path)
        if (kind := content.get("peft_type", "LORA")) != "LORA":
            raise ModelLoadError(f"its peft_type is {kind!r}, and only LoRA is served; {MERGE_IT}")
        for setting, reason in _VARIANTS.items():
            if content.get(setting):
                raise ModelLoadError(reason)
        if str(start := content.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
            raise ModelLoadError(
                f"it was trained on weights that init_lora_weights={start!r} had changed; save it "
                "with path_initial_model_for_weight_conversion, which makes it a plain LoRA"
            )
        return parse(cls, content, path.name)

    def rank(self, module: str) -> int:
        return _look_up(module, self.rank_pattern, self.r)

    def scale(self, module: str) -> float:
        rank, alpha = self.rank(module), _look_up(module, self.alpha_pattern, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def adapter_files(names: Collection[str]) -> list[str]:
    """Those that are needed, out of a folder's or a hub repository's."""
    if CONFIG_NAME not in names:
        raise ModelLoadError(f"it has no {CONFIG_NAME}; name what PEFT's save_pretrained wrote")
    if WEIGHTS_NAME in names:
        return [CONFIG_NAME, WEIGHTS_NAME]
    if "adapter_model.bin" in names:
        raise ModelLoadError("its weights are pickles, which can run code; save it as safetensors")
    raise ModelLoadError(f"it has no {WEIGHTS_NAME}; download it again")


def _look_up(module: str, patterns: Mapping[str, _T], default: _T) -> _T:
    """The first pattern counts that matches the end of the name, from a dot on."""
    for pattern, value in patterns.items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        except re.error as error:
            raise ModelLoadError(
                f"the pattern {pattern!r} in {CONFIG_NAME} is not a regex ({error}); mend it"
            ) from None
    return default
