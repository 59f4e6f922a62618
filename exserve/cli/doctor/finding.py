"""What the doctor says of one thing."""

from typing import Literal, NamedTuple

Level = Literal["ok", "note", "warning", "problem"]


class Finding(NamedTuple):
    level: Level
    subject: str
    text: str
    command: str | None = None
    """What mends it."""
