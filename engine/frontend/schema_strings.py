"""The formats and patterns of JSON schemas, as those that llguidance compiles.

A rewrite is `None` where the keyword can stay, and raises `NotExpressibleError` where it has none.
"""

import re
from collections.abc import Iterator

from exserve.engine.frontend.schema_algebra import (
    Check,
    Keywords,
    Node,
    NotExpressibleError,
    types_of,
    without,
)

_NATIVE_FORMATS = {
    *("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
}
_FREE_FORMATS = {"binary", "password", "path", "file-path", "directory-path"}
_HEX = "[0-9a-fA-F]"
OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_DATE = (
    "(?:[0-9]{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])"
    "|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
    "|(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|2000)-02-29)"
)
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_BASE64 = "^(?:{0}{{4}})*(?:{0}[AQgw]==|{0}{{2}}[AEIMQUYcgkosw048]=)?$"
_URI_PART = f"(?:[-\\w.~!$&'()*+,;=@]|%{_HEX}{{2}})"
_RELATIVE_URI = (
    f"^/?(?:{_URI_PART}+(?:/{_URI_PART}*)*)?(?:\\?(?:{_URI_PART}|[/?:])*)?"
    f"(?:#(?:{_URI_PART}|[/?:])*)?$"
)
_FORMAT_PATTERNS = {
    "uuid": f"^{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    **{
        f"uuid{n}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
        for n in range(1, 9)
    },
    "date": f"^{_DATE}$",
    "date-time": f"^{_DATE}T{_CLOCK}:[0-5][0-9](?:\\.[0-9]+)?(?:Z|[+-]{_CLOCK})$",
    **dict.fromkeys(("base64", "byte"), _BASE64.format("[A-Za-z0-9+/]")),
    "base64url": _BASE64.format("[A-Za-z0-9_-]"),
    "ipv4interface": f"^{OCTET}(?:\\.{OCTET}){{3}}/(?:3[0-2]|[12]?[0-9])$",
    "fraction": "^-?[0-9]+(?:/[1-9][0-9]*)?$",
    "json-pointer": "^(?:/(?:[^~/]|~[01])*)*$",
}
_URI_REFERENCE = {"anyOf": [{"format": "uri"}, {"pattern": _RELATIVE_URI}]}
_FORMATS: dict[str, Keywords] = {
    **{name: {"pattern": pattern} for name, pattern in _FORMAT_PATTERNS.items()},
    **{name: {"format": "uri"} for name in ("url", "iri", "multi-host-uri")},
    **dict.fromkeys(("uri-reference", "iri-reference"), _URI_REFERENCE),
    "idn-email": {"format": "email"},
    "idn-hostname": {"format": "hostname"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
}

_COMPLEMENTS = {
    r"\.": r"^(?:[^.]|$)",
    r".*\.\.": r"^(?:\.?[^.])*\.?$",
    r"^[-+.]*$": r"[^-+.]",
    r"\s*$": r"\S",
}
"""For the negative lookaheads of Zod's emails and pydantic's decimals, and for "not blank"."""
_ZOD_DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?"
    r"(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)
_REGEX_TOKEN = re.compile(r"(?s)\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.")


def rewrite_format(node: Keywords) -> Node | None:
    name = node["format"]
    if name in _NATIVE_FORMATS:
        return None
    # Zod names a format of its own beside the patterns that define it.
    parts = [each for each in (node, *node.get("allOf", ())) if isinstance(each, dict)]
    is_defined = any(each.keys() & {"pattern", "enum"} for each in parts)
    if is_defined or name in _FREE_FORMATS or "string" not in types_of(node):
        return True
    if name not in _FORMATS:
        raise NotExpressibleError
    return _FORMATS[name]


def rewrite_pattern(pattern: str, check: Check) -> Node | None:
    """Rust's regexes have no lookaround, but a lookahead at the start is a pattern of its own."""
    if not check({"pattern": pattern}):
        return None
    if pattern == _ZOD_DURATION:
        return {"format": "duration"}
    patterns, is_exact = _split_lookarounds(pattern)
    usable = [{"pattern": each} for each in patterns if not check({"pattern": each})]
    if is_exact and len(usable) == len(patterns):
        return {"allOf": usable}
    raise NotExpressibleError({"allOf": usable} if usable else True)


def as_pattern(rules: Keywords) -> str | None:
    """One pattern for the strings that fit these keywords, or `None` if every string does."""
    if "pattern" in rules or rules.get("format") in _FREE_FORMATS:
        rules = without(rules, "format")
    if not rules:
        return None
    if rules.keys() == {"pattern"}:
        return str(rules["pattern"])
    if rules.keys() == {"format"} and rules["format"] in _FORMAT_PATTERNS:
        return _FORMAT_PATTERNS[rules["format"]]
    if rules.keys() <= {"minLength", "maxLength"}:
        return f"^(?s:.{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}})$"
    raise NotExpressibleError


def find_anchors(pattern: str) -> tuple[bool, bool]:
    """Whether any part of it is tied to the start of the text, and whether any is to the end."""
    tokens = set(_REGEX_TOKEN.findall(pattern))
    return bool(tokens & {"^", r"\A"}), bool(tokens & {"$", r"\z"})


def _split_lookarounds(pattern: str) -> tuple[list[str], bool]:
    """Patterns without lookaround that each match must fit, and whether they mean no more."""
    tokens = iter(_REGEX_TOKEN.findall(pattern))
    rest, lookaheads, is_exact, depth, has_alternatives = "", [], True, 0, False
    for token in tokens:
        if token.startswith("(?"):
            inner = "".join(_up_to_closing(tokens))
            if token == "(?=" and rest == "^":
                lookaheads.append(f"^(?:{inner})")
            elif token == "(?!" and rest == "^" and inner in _COMPLEMENTS:
                lookaheads.append(_COMPLEMENTS[inner])
            else:
                is_exact = False
        elif token in (r"\b", r"\B"):
            is_exact = False
        else:
            rest += token
            depth += (token == "(") - (token == ")")
            has_alternatives |= token == "|" and depth == 0
    return ([rest], False) if has_alternatives else ([rest, *lookaheads], is_exact)


def _up_to_closing(tokens: Iterator[str]) -> Iterator[str]:
    depth = 1
    for token in tokens:
        depth += token.startswith("(") - (token == ")")
        if depth == 0:
            return
        yield token
