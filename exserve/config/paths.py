"""Files, folders and hub ids. A relative path starts at the folder given to `Config.parse`."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, ValidationInfo

from exserve.config.values import Name

# Not every folder will do: beside `Qwen/small`, the hub's `Qwen/large` may well be meant.
_USUAL_FOLDERS = {"adapters", "checkpoints", "loras", "model", "models", "weights"}


def anchor_model(model: str, base: Path) -> str:
    """Make a folder absolute, since replicas may run elsewhere, and leave a hub id as it is."""
    folder = _anchor(model, base)
    is_folder = model.startswith((".", "~")) or any(map(os.path.exists, (folder, model)))
    return folder if is_folder or _is_in_usual_folder(model, base) else model


def _is_in_usual_folder(model: str, base: Path) -> bool:
    """A slip in `models/llama` must not fetch whatever the hub has under that name."""
    parent = model.rpartition("/")[0]
    return parent.lower() in _USUAL_FOLDERS and "@" not in model and (base / parent).is_dir()


def _anchor(path: str, base: Path) -> str:
    return str(base / os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises on "~typo")


# A schema that holds one of ours may be validated with a context of its own.
def _file(path: str, info: ValidationInfo) -> str:
    return _anchor(path, info.context) if isinstance(info.context, Path) else path


def _folder_or_hub_id(model: str, info: ValidationInfo) -> str:
    return anchor_model(model, info.context) if isinstance(info.context, Path) else model


def _file_or_jinja(template: str, info: ValidationInfo) -> str:
    return _file(template, info) if template and "{" not in template else template


File = Annotated[Name, AfterValidator(_file)]
FolderOrHubId = Annotated[Name, AfterValidator(_folder_or_hub_id)]
FileOrJinja = Annotated[str, AfterValidator(_file_or_jinja)]
