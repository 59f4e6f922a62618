"""The kinds of value that several fields share."""

from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

T = TypeVar("T")


def encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("holds half of a surrogate pair; send valid Unicode") from None
    return text


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _not_empty(text: str) -> str:
    if not text:
        raise ValueError("an empty string would match everywhere; leave it out")
    return text


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a whole number, not true or false")
    return value


AnyCase = Annotated[T, BeforeValidator(lowered)]
"""One of a few words, in any letter case."""
Many = Annotated[list[T], Field(fail_fast=True)]
"""Only the first bad item is reported, and describing thousands would hold the GIL."""
Text = Annotated[str, AfterValidator(encodable)]
Pattern = Annotated[Text, AfterValidator(_not_empty), Field(json_schema_extra={"minLength": 1})]
Count = Annotated[int, Field(ge=0), BeforeValidator(_not_a_switch)]
"""2.0 and "2" are 2, but true is not 1."""
TokenId = Count
Patterns = Annotated[
    Many[Pattern], BeforeValidator(listed, json_schema_input_type=Pattern | list[Pattern])
]
"""One alone needs no list."""
