"""YAML as people save it. Errors take one line and quote no value, which could be a key."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from exserve.errors import ConfigError

_TAG = "tag:yaml.org,2002:"
_GUESSED_TAGS = {_TAG + kind for kind in ("bool", "float", "int", "timestamp", "value")}


class _Loader(yaml.SafeLoader):
    """Leaves values as text for the schema to read: to YAML, 0512 is 330 and `no` is false.

    It also refuses a repeated key, of which PyYAML would keep the last.
    """

    _is_for_ray = False
    """Inside `runtime_env`, which reaches Ray with no schema between."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        return _TAG + "str" if tag in _GUESSED_TAGS and not self._is_for_ray else tag

    def compose_node(self, parent: Any, index: Any) -> yaml.Node:
        was_for_ray = self._is_for_ray
        self._is_for_ray |= isinstance(index, yaml.ScalarNode) and index.value == "runtime_env"
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        if is_alias and self._is_for_ray and isinstance(node, yaml.ScalarNode) and not node.style:
            # Its anchor may lie outside, where it was left as text.
            node = yaml.ScalarNode(self.resolve(type(node), node.value, (True, False)), node.value)
        self._is_for_ray = was_for_ray
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem="the key is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return node


def read_yaml(path: Path) -> Any:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(error.strerror) from None
    except UnicodeDecodeError:
        raise ConfigError("the file is not UTF-8 text; save it as UTF-8") from None
    if not text.strip():
        raise ConfigError("the file is empty")
    # Pasted from a web page, such a space silently becomes part of a key.
    if pasted := re.search(r"(?m)^[ -]*(?:[\w./@-]+:)? *\xa0", text):
        line = text.count("\n", 0, pasted.start()) + 1
        raise ConfigError(f"line {line}: replace the no-break space with a plain one")
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_describe(error, text)) from None
    except yaml.YAMLError:
        raise ConfigError("the file holds control characters; save it as UTF-8 text") from None
    except (ValueError, RecursionError):
        raise ConfigError("a value cannot be read as YAML; put it in quotes") from None


def _describe(error: yaml.MarkedYAMLError, text: str) -> str:
    # An unclosed quote or a missing colon is noticed only further down.
    began_earlier = isinstance(error, yaml.scanner.ScannerError) and error.context_mark
    mark = error.context_mark if began_earlier else error.problem_mark
    assert mark is not None
    line = "".join(text.splitlines()[mark.line : mark.line + 1])
    key = re.match(r"[\s-]*([\w./@-]+):", line)
    problem = re.sub(r"(alias|tag|handle) .*", r"\1; put the value in quotes", error.problem or "")
    if "'\\t'" in problem:
        problem = "YAML allows no tab here; use spaces"
    elif line.startswith("```"):
        problem = "remove the code fence that was copied with the text"
    return f"line {mark.line + 1}{f', at {key[1]}' if key else ''}: {problem}"
