"""Which keys a schema takes at each depth, and where a key that it refused was meant to go."""

from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import takewhile
from typing import Any, get_args, get_origin

from pydantic import BaseModel

from exserve.config.foreign import COUNTERPARTS, WITHOUT_COUNTERPART
from exserve.config.values import fold

Place = tuple[str | int, ...]
"""The keys and list indices that lead from the top to a value."""

ANY_NAME = "NAME"
_SIMILAR = 0.6
_VERY_SIMILAR = 0.85


@dataclass(frozen=True)
class KeysOf:
    """Marks a field that holds a plain dict, with the keys of this schema."""

    schema: type[BaseModel]


def dotted(place: Place) -> str:
    """A place on one line, with nothing in it that a terminal would obey."""
    return ".".join(part if part.isprintable() else ascii(part) for part in map(str, place))


class Layout:
    def __init__(self, schema: type[BaseModel]) -> None:
        self._sections = dict(_sections(schema, ()))

    def keys_at(self, place: Place) -> list[str]:
        """The keys of the section there, required ones first. Empty if it is no section."""
        for pattern, schema in self._sections.items():
            if len(pattern) == len(place) == _num_shared(pattern, place):
                fields = schema.model_fields
                return sorted(fields, key=lambda key: not fields[key].is_required())
        return []

    def home_of(self, key: str, near: Place) -> str | None:
        """The sections nearest to `near` that take `key`, in words."""
        homes = [place for place, schema in self._sections.items() if key in schema.model_fields]
        if not homes:
            return None
        most = max(_num_shared(home, near) for home in homes)
        nearest = [near[:most] + home[most:] for home in homes if _num_shared(home, near) == most]
        return " or ".join(f"under {dotted(at)}" if at else "at the top level" for at in nearest)

    def advise(self, key: str, section: Place) -> str:
        """What to write instead of a key that `section` does not take."""
        here = self.keys_at(section)
        everywhere = [each for schema in self._sections.values() for each in schema.model_fields]
        likeness, neighbour = _most_like(key, here)
        if likeness == 1:
            return f"did you mean {neighbour}?"
        if home := self.home_of(key, section):
            slip = f", unless you meant {neighbour}" if likeness >= _VERY_SIMILAR else ""
            return f"it belongs {home}{slip}"
        if ours := COUNTERPARTS.get(key):
            home = None if ours in here else self.home_of(ours, section)
            return f"exserve's is {ours}" + (f", {home}" if home else "")
        if key in WITHOUT_COUNTERPART:
            return "docs/migrating.md says what takes the place of this TabbyAPI setting"
        far_likeness, far = _most_like(key, everywhere)
        if far_likeness > likeness and far_likeness >= _VERY_SIMILAR:
            return f"did you mean {far}, which belongs {self.home_of(far, section)}?"
        if likeness >= _SIMILAR:
            return f"did you mean {neighbour}?"
        return f"the keys here are {', '.join(sorted(here))}"


def _sections(kind: Any, place: Place) -> Iterator[tuple[Place, type[BaseModel]]]:
    if get_origin(kind) is dict:
        yield from _sections(get_args(kind)[1], (*place, ANY_NAME))
    elif get_origin(kind) is list:
        yield from _sections(get_args(kind)[0], (*place, 0))
    elif isinstance(kind, KeysOf):
        yield from _sections(kind.schema, place)
    elif isinstance(kind, type) and issubclass(kind, BaseModel):
        yield place, kind
        for key, field in kind.model_fields.items():
            for each in field.annotation, *field.metadata:
                yield from _sections(each, (*place, key))
    else:
        for each in get_args(kind):
            yield from _sections(each, place)


def _num_shared(pattern: Place, place: Place) -> int:
    pairs = zip(pattern, place, strict=False)
    return len(list(takewhile(lambda pair: pair[0] in (pair[1], ANY_NAME, 0), pairs)))


def _most_like(word: str, keys: list[str]) -> tuple[float, str]:
    return max((SequenceMatcher(None, fold(word), fold(key)).ratio(), key) for key in keys)
