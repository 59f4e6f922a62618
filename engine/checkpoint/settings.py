"""Reading a model's JSON files."""

import json
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import ConfigDict, Field, ValidationError

from exserve.errors import ModelLoadError
from exserve.validation import Schema, first_problem

Size = Annotated[int, Field(gt=0, lt=2**31)]


class Settings(Schema):
    """The few keys that matter here, out of a file that has many more."""

    model_config = ConfigDict(extra="ignore", protected_namespaces=())


SettingsT = TypeVar("SettingsT", bound=Settings)


class _Stops(Settings):
    eos_token_id: list[int] | int = Field(default_factory=list)
    text_config: "_Stops | None" = None

    def ids(self) -> list[int]:
        named = self.eos_token_id
        inner = self.text_config.ids() if self.text_config else []
        return inner + (named if isinstance(named, list) else [named])


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ModelLoadError(f"{path.name} is not valid JSON ({error})") from None
    if not isinstance(content, dict):
        raise ModelLoadError(f"{path.name} should hold a JSON object")
    return content


def parse(schema: type[SettingsT], content: dict[str, Any], file_name: str) -> SettingsT:
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        raise ModelLoadError(
            f"{file_name} has a bad or missing value for {first_problem(error)[1]}"
        ) from None


def unsupported(setting: str, supported: str) -> ModelLoadError:
    return ModelLoadError(f"config.json has {setting}, but exserve supports only: {supported}")


def read_eos_ids(folder: Path, vocab_size: int) -> frozenset[int]:
    """Every end-of-sequence id that either config names and the model can produce."""
    ids: list[int] = []
    for path in (folder / "config.json", folder / "generation_config.json"):
        if path.exists():
            ids += parse(_Stops, read_json(path), path.name).ids()
    return frozenset(id_ for id_ in ids if 0 <= id_ < vocab_size)
