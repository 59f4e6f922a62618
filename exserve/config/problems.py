"""One line about what is wrong with some settings. It quotes no value, which could be a key."""

import re

from pydantic import BaseModel, ValidationError

from exserve.config.layout import Layout, Place, dotted

_UNKNOWN_KEY = ("extra_forbidden", "invalid_key")
_REASONS = {
    "missing": "is required",
    "string_type": "expected text; put it in quotes",
    "bool_type": "expected true or false",
    "bool_parsing": "expected true or false",
    "list_type": 'expected a list; start each item with "- "',
    "dict_type": 'expected lines of NAME: VALUE, with no "- " before them',
}


def describe(error: ValidationError, schema: type[BaseModel]) -> str:
    """A stray key comes first, since it is often why another key is missing."""
    layout = Layout(schema)
    problems = error.errors(include_input=False, include_url=False)
    for problem in problems:
        if line := _taken_for_a_name(problem["type"], problem["loc"], layout):
            return line
    for problem in problems:
        if problem["type"] in _UNKNOWN_KEY:
            return _unknown_key(problem["loc"], layout)

    kind, place = problems[0]["type"], problems[0]["loc"]
    reason = _REASONS.get(kind, problems[0]["msg"].removeprefix("Value error, "))
    if kind == "model_type":
        keys = layout.keys_at(place)
        reason = f"expected the keys {', '.join(keys[:5])}{', ...' if keys[5:] else ''}"
    return f"{dotted(place)}: {reason}" if place else reason


def _taken_for_a_name(kind: str, place: Place, layout: Layout) -> str | None:
    """Indented wrongly, a setting passes for the name of a model."""
    if kind not in ("missing", "model_type"):
        return None
    entry = place[:-1] if kind == "missing" else place
    if not entry or layout.keys_at(entry[:-1]):
        return None
    home = layout.home_of(str(entry[-1]), entry[:-1])
    return home and f"{dotted(entry)}: a name is expected here; this key belongs {home}"


def _unknown_key(place: Place, layout: Layout) -> str:
    section, key = place[:-1], str(place[-1])
    if joined := re.match(r"(.*?)[:=]", key):
        return f"{dotted((*section, joined[1]))}: put a colon and a space before the value"
    return f"{dotted(place)}: there is no such field; {layout.advise(key, section)}"
