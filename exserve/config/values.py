"""Numbers, choices and paths, as people write them in a file or a flag."""

import os
import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

_QUANTITY = re.compile(
    r"""(?P<number> [-+]? (?:
        [1-9]\d{0,2} (?: [,\ '] \d{3} )+                      # 32,768
        | (?: \d[\d_]* \.? \d* | \.\d+ ) (?: e[-+]?\d{1,2} )?  # 32_768, 0.5, .5, 1e6
    ))
    \ ? (?P<unit> [a-z%]* )""",
    re.VERBOSE,
)
_HEXADECIMAL = re.compile(r"0x[\da-f]+")
_POINT_OR_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")

_MULTIPLES = {"k": 2**10, "m": 2**20}
_BYTE_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_DTYPES = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}
_CACHE_BITS = {"4": 4, "q4": 4, "8": 8, "q8": 8, "16": None, "fp16": None, "none": None}


def fold(word: object) -> str:
    """What is left of a key or a choice without its letter case, hyphens and underscores."""
    return re.sub(r"[ _]|\b-", "", _plain(str(word))) if isinstance(word, str | int) else ""


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _reads(expected: str, units: Mapping[str, int | Decimal], *, whole: bool) -> BeforeValidator:
    """Turns text into a number, whose range pydantic then checks."""

    def read(value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError(f"expected {expected}")
        if not isinstance(value, str):
            return value
        text = _plain(value)
        if _HEXADECIMAL.fullmatch(text):
            return int(text, 16)
        if whole and _POINT_OR_THOUSANDS.fullmatch(text):
            raise ValueError("the point could mark a fraction or thousands; leave it out")
        found = _QUANTITY.fullmatch(text)
        if not found or found["unit"] not in ("", *units):
            raise ValueError(f"expected {expected}")
        amount = Decimal(re.sub("[, '_]", "", found["number"])) * units.get(found["unit"], 1)
        if whole and amount != int(amount):
            raise ValueError(f"expected {expected}, with no fraction")
        return int(amount) if whole else float(amount)

    return BeforeValidator(read)


def _cache_bits(value: Any) -> int | None:
    if fold(value) not in _CACHE_BITS:
        raise ValueError("expected 4, 8, or FP16 for a cache that is not quantized")
    return _CACHE_BITS[fold(value)]


def _switch(section: Any) -> Any:
    """`true` stands for a section with its defaults, and `false` for none."""
    if fold(section) in ("true", "yes", "on"):
        return {}
    return None if fold(section) in ("false", "no", "off", "none") else section


AS_CACHE_BITS = BeforeValidator(_cache_bits)
AS_DTYPE = BeforeValidator(lambda name: _DTYPES.get(fold(name), name))
AS_SWITCH = BeforeValidator(_switch)
AS_INTEGER = _reads("a whole number", {}, whole=True)
AS_COUNT = _reads("a whole number, such as 32768 or 32k", _MULTIPLES, whole=True)
AS_BYTES = _reads("a number of bytes, such as 16777216 or 16MiB", _BYTE_UNITS, whole=True)
AS_PERCENT = _reads("a whole percentage, such as 25", {"%": 1}, whole=True)
AS_NUMBER = _reads("a number, such as 2 or 0.5", _MULTIPLES, whole=False)
AS_SECONDS = _reads("a number of seconds, such as 60 or 0.5", {"s": 1}, whole=False)
AS_SHARE = _reads("a share, such as 0.9 or 90%", {"%": Decimal("0.01")}, whole=False)

Integer = Annotated[int, Field(gt=0), AS_INTEGER]
Count = Annotated[int, Field(gt=0), AS_COUNT]
Bytes = Annotated[int, Field(gt=0), AS_BYTES]
Number = Annotated[float, Field(gt=0), AS_NUMBER]
Seconds = Annotated[float, Field(gt=0), AS_SECONDS]
Delay = Annotated[float, Field(ge=0), AS_SECONDS]
Share = Annotated[float, Field(gt=0, le=1), AS_SHARE]
Name = Annotated[str, Field(min_length=1)]


def anchor(path: str, base: Path) -> str:
    """The absolute form of a path that starts at `base`."""
    return str(base / os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises on "~typo")


def anchor_model(model: str, base: Path) -> str:
    """Make a folder absolute, since replicas may run elsewhere, and leave a hub id as it is."""
    folder = anchor(model, base)
    is_folder = model.startswith((".", "~")) or any(map(os.path.exists, (folder, model)))
    return folder if is_folder else model


# The context of these three is the `folder` that was given to `Config.parse`, if any.
def _file(path: str, info: ValidationInfo) -> str:
    return anchor(path, info.context) if info.context else path


def _folder_or_hub_id(model: str, info: ValidationInfo) -> str:
    return anchor_model(model, info.context) if info.context else model


def _file_or_jinja(template: str, info: ValidationInfo) -> str:
    return _file(template, info) if template and "{" not in template else template


File = Annotated[Name, AfterValidator(_file)]
FolderOrHubId = Annotated[Name, AfterValidator(_folder_or_hub_id)]
FileOrJinja = Annotated[str, AfterValidator(_file_or_jinja)]
