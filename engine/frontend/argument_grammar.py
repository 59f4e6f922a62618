"""The grammar of one call's arguments, in llguidance's Lark.

llguidance's lexer is greedy and never backtracks. So a literal starts after its white space, which
two alternatives may share, and a bare string is one lexeme with the text that ends it.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from llguidance import regex_to_lark

from exserve.engine.frontend.schema_algebra import NotExpressibleError
from exserve.engine.frontend.schema_strings import OCTET, as_pattern, find_anchors
from exserve.engine.processors.grammar import json_rule
from exserve.engine.text.parsers import (
    ID,
    INDEX,
    KEY,
    SLOT,
    Pairs,
    Tags,
)
from exserve.engine.text.parsers.arguments import (
    Schema,
    branches,
    listed_values,
    write_literal,
    write_pair,
)
from exserve.errors import InvalidRequestError
from exserve.request.tools import Function

MAX_GRAMMAR_SIZE = 2**23
"""In characters, for all of a request's tools."""
EMPTY = '""'
ANY_TEXT = "/(?s:.*)/"
SLOT_LEXEMES = {
    ID: "/[A-Za-z0-9_]{1,32}/",
    INDEX: "/[0-9]{1,3}/",
    KEY: "/[A-Za-z_][A-Za-z0-9_]{0,63}/",
}
_ANY: Schema = {"type": ["string", "number", "boolean", "null", "array", "object"]}
_LABEL = "[a-z0-9]+(?:-[a-z0-9]+)*"
_FORMATS = {
    "time": "^(?:[01][0-9]|2[0-3])(?::[0-5][0-9]){2}(?:Z|[+-](?:[01][0-9]|2[0-3]):[0-5][0-9])$",
    "duration": r"^P(?:\d+[YMWD]|(?:\d+D)?T(?:\d+H(?:\d+M)?|\d+M(?:\d+S)?|\d+S))$",
    "hostname": rf"^{_LABEL}(?:\.{_LABEL})*$",
    "email": rf"^[\w+-]+(?:\.[\w+-]+)*@{_LABEL}(?:\.{_LABEL})+$",
    "ipv4": rf"^{OCTET}(?:\.{OCTET}){{3}}$",
    "ipv6": "^[0-9a-f]{1,4}(?::[0-9a-f]{1,4}){7}$",
    "uri": r"^[a-z][a-z0-9+.-]*:(?:[-\w.~!$&()*+,;=@/:?]|%[0-9a-fA-F]{2})*(?:#[-\w.~/]*)?$",
}
"""llguidance has these only inside JSON strings. Each allows the usual part of its format."""
_UNENFORCED = {
    *("allOf", "not", "if", "dependentRequired", "dependentSchemas", "patternProperties"),
    *("propertyNames", "minProperties", "maxProperties", "contains", "uniqueItems"),
}
"""Where a value is not written as JSON."""


class _UnenforcedError(Exception):
    """It names a keyword of a strict schema."""


class Rules:
    """A grammar that is being written. `markers` are the dialect's special tokens."""

    def __init__(self, markers: Mapping[int, str], stop_ids: Collection[int] = ()) -> None:
        self.lines: list[str] = []
        self._ids = {name: token_id for token_id, name in markers.items()}
        self._stop_ids = stop_ids
        self._size = 0
        names = sorted(self._ids, key=len, reverse=True)
        self.special = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")

    def add(self, body: str, kind: str = "rule", option: str = "") -> str:
        """Its name. Lark takes one in capitals for a lexeme."""
        name = f"{kind}_{len(self.lines)}"
        self.lines.append(f"{name}{option}: {body or EMPTY}")
        self.count(body)
        return name

    def count(self, text: str) -> str:
        """A schema's parts are repeated in its grammar, which could so grow without bound."""
        self._size += len(text)
        if self._size > MAX_GRAMMAR_SIZE:
            raise InvalidRequestError.of("tools", "their grammar is too large; send fewer tools")
        return text

    def text(self, pattern: str) -> str:
        """An expression for a pattern. It ends before a stop token, which any grammar ends with."""
        parts: list[str] = []
        for rank, run in enumerate(self.special.split(pattern)):
            if rank % 2 and self._ids[run] in self._stop_ids:
                break
            if rank % 2:
                parts.append(f"<[{self._ids[run]}]>")
                continue
            words = run.lstrip()
            pieces = [*run[: len(run) - len(words)], *filter(None, SLOT.split(words))]
            parts += (SLOT_LEXEMES.get(each) or literal(each) for each in pieces)
        return " ".join(parts)


def arguments_rule(rules: Rules, pairs: Pairs | None, function: Function, is_forced: bool) -> str:
    parameters = function.parameters if is_forced or function.strict else {}
    if parameters is None:
        return "" if pairs else '"{}"'
    schema = {"type": "object", **parameters}
    if not pairs:
        return json_rule(schema)
    try:
        return _Values(rules, pairs, schema, function.strict).arguments()
    except _UnenforcedError as error:
        reason = f"{error} cannot be enforced in this model's calls; leave it or strict out"
    except InvalidRequestError:
        raise
    except (AttributeError, TypeError, ValueError, RecursionError):
        reason = "is not a valid JSON schema, or is nested too deeply"
    raise InvalidRequestError.of("tools", f"in {function.name!r}: {reason}")


class _Values:
    """The arguments of one function, as pairs. Whatever is written as JSON is llguidance's job."""

    def __init__(self, rules: Rules, pairs: Pairs, root: Schema, is_strict: bool) -> None:
        self._rules = rules
        self._pairs = pairs
        self._root = root
        self._is_strict = is_strict
        self._nested: dict[tuple[str, int], tuple[Any, str]] = {}
        """By the id of a schema, itself and its rule, so that a recursive one comes to an end."""

    def arguments(self) -> str:
        options = branches(self._root, self._root)
        return " | ".join(
            self._members(each, self._pair, self._pairs.separator) for each in options
        )

    def _pair(self, key: str, schema: Any) -> str:
        pairs, text = self._pairs, self._rules.text
        options: list[str] = []
        string, other = (
            Tags(each.open.replace(KEY, key), each.close.replace(KEY, key))
            for each in (pairs.string, pairs.other)
        )
        for each in self._branches(schema):
            if (values := listed_values(each)) is not None:
                options += (text(write_pair(pairs, key, value)) for value in values)
            elif each["type"] == "string" and string.close:
                options.append(f"{text(string.open)} {self._string(each, string.close)}")
            else:
                options.append(f"{text(other.open)} ({self._value(each)}) {text(other.close)}")
        return self._rules.add(" | ".join(options)) if options else ""

    def _value(self, schema: Schema) -> str:
        """Of one type, and not a bare string."""
        pairs, kind = self._pairs, schema["type"]
        if kind == "boolean":  # Many templates write Python's.
            return '"true" | "false"' + ("" if pairs.quote else ' | "True" | "False"')
        if kind == "null":
            return '"null" | "None"'
        if kind not in ("array", "object") or not (pairs.quote or pairs.item):
            return self._json(schema)
        if pairs.item and kind == "object":
            return self._members(schema, self._nested_pair, pairs.separator)
        if pairs.item:
            return self._items(schema, lambda each: self._nested_pair(pairs.item, each), "")
        if kind == "array":
            return f'"[" {self._items(schema, self._literal_value, ",")} "]"'

        def member(key: str, each: Any) -> str:
            return f"{self._rules.text(key + ':')} {self._literal_value(each)}"

        return f'"{{" ({self._members(schema, member, ",")}) "}}"'

    def _nested_pair(self, key: str, schema: Any) -> str:
        return self._once((key, id(schema)), schema, lambda: self._pair(key, schema))

    def _literal_value(self, schema: Any) -> str:
        def write() -> str:
            quote = self._pairs.quote
            options: list[str] = []
            for each in self._branches(schema):
                if (values := listed_values(each)) is not None:
                    options += (self._rules.text(write_literal(value, quote)) for value in values)
                elif each["type"] == "string":
                    options.append(f"{self._rules.text(quote)} {self._string(each, quote)}")
                else:
                    options.append(self._value(each))
            return " | ".join(options)

        return self._once(("", id(schema)), schema, write)

    def _once(self, key: tuple[str, int], schema: Any, write: Callable[[], str]) -> str:
        if key not in self._nested:
            line, name = len(self._rules.lines), self._rules.add("")
            self._nested[key] = schema, name
            self._rules.lines[line] = f"{name}: {write() or EMPTY}"
        return self._nested[key][1]

    def _members(self, schema: Schema, pair: Callable[[str, Any], str], separator: str) -> str:
        """In the schema's order or by name, as templates write them. Only a map has free keys."""
        self._check(schema)
        rules, comma = self._rules, self._rules.text(separator)
        required, extra = schema.get("required", ()), schema.get("additionalProperties", True)
        listed = {**schema.get("properties", {})}
        listed |= {key: extra for key in required if key not in listed}
        if not listed:
            free = extra is not False and not self._pairs.item and pair(KEY, extra)
            return f"({free} ({comma} {free})*)?" if free else EMPTY
        written = {key: rule for key, each in listed.items() if (rule := pair(key, each))}
        options = []
        for order in dict.fromkeys([tuple(written), tuple(sorted(written))]):
            first = rest = EMPTY
            for key in reversed(order):
                one, is_optional = written[key], key not in required
                first = rules.add(f"{one} {rest}" + f" | {first}" * is_optional)
                rest = rules.add(f"({comma} {one}){'?' * is_optional} {rest}")
            options.append(first)
        return " | ".join(options)

    def _items(self, schema: Schema, item: Callable[[Any], str], separator: str) -> str:
        self._check(schema)
        comma = self._rules.text(separator)
        if fixed := schema.get("prefixItems"):
            return f" {comma} ".join(map(item, fixed))
        one, least, most = (
            item(schema.get("items", True)),
            schema.get("minItems", 0),
            schema.get("maxItems"),
        )
        if most == 0:
            return EMPTY
        more = (
            ""
            if most == 1
            else f"({comma} {one}){{{max(least - 1, 0)},{most - 1 if most else ''}}}"
        )
        return f"({one} {more}){'' if least else '?'}"

    def _string(self, schema: Schema, close: str) -> str:
        """Bare text that does not hold `close`, and then that."""
        self._check(schema)
        terms = [ANY_TEXT, f"~({ANY_TEXT} {literal(close.strip())} {ANY_TEXT})"]
        for keys in ["pattern"], ["format"], ["minLength", "maxLength"]:
            try:
                wanted = {key: schema[key] for key in keys if key in schema}
                pattern = _FORMATS.get(wanted.get("format", "")) or as_pattern(wanted)
            except NotExpressibleError:
                pattern = None
                self._check({"format": True}, {"format"})
            if pattern:
                # A lexeme is a whole match, in which llguidance ignores anchors.
                before, after = ("" if each else ANY_TEXT for each in find_anchors(pattern))
                terms.append(f"({before} /{regex_to_lark(pattern, 'dw')}/ {after})")
        plain, *rest = self._rules.special.split(close, maxsplit=1)
        lexeme = f"({' & '.join(terms)}) {literal(plain) if plain else ''}"
        return f"{self._rules.add(lexeme, 'TEXT')} {self._rules.text(''.join(rest))}"

    def _json(self, schema: Schema) -> str:
        if '"$ref"' not in (text := json.dumps(schema)):
            return json_rule(schema)
        moved = self._rules.count(json.dumps({**json.loads(text), "$defs": {"root": self._root}}))
        return json_rule(json.loads(moved.replace('"$ref": "#', '"$ref": "#/$defs/root')))

    def _branches(self, schema: Any) -> list[Schema]:
        found = branches(schema, self._root)
        is_typed = (("type" in each or listed_values(each) is not None, each) for each in found)
        return [
            typed
            for has_type, each in is_typed
            for typed in ([each] if has_type else branches({**each, **_ANY}, self._root))
        ]

    def _check(self, schema: Schema, keywords: Collection[str] = _UNENFORCED) -> None:
        for keyword in keywords:
            if self._is_strict and schema.get(keyword):
                raise _UnenforcedError(keyword)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
