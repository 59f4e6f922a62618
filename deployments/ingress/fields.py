"""Which fields of a body are honoured, refused or ignored."""

import logging
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

from exserve.deployments.ingress.errors import quoted
from exserve.deployments.ingress.responses import Json, to_json
from exserve.errors import InvalidRequestError

logger = logging.getLogger("ray.serve")

Neutral = Mapping[str, tuple[Any, ...]]
"""Fields that cannot be honoured, each with the values that ask for nothing."""


def _each(names: str, *neutral: Any) -> Neutral:
    return dict.fromkeys(names.split(), neutral)


UNSUPPORTED: Neutral = {
    # Parts of a prompt, on the routes that do not honour them
    **_each("tools", []),
    **_each("prompt_embeds", "", []),
    **_each("add_bos_token", True),
    # Over HTTP, `model` names it
    **_each("adapter", "", False),
    # OpenAI
    **_each("functions", []),
    **_each("function_call", "none", "auto"),
    **_each("modalities", ["text"]),
    **_each("audio moderation prediction reasoning_effort web_search_options"),
    **_each("verbosity", "medium"),
    **_each("best_of", 1),
    **_each("suffix", ""),
    # vLLM and TabbyAPI: constraints
    **_each("structural_tag", "", {}),
    **_each("guided_decoding_backend guided_whitespace_pattern"),
    **_each("logits_processors", "", []),
    # vLLM and TabbyAPI: samplers
    **_each("mirostat use_beam_search", False),
    **_each("mirostat_mode smoothing_factor skew repetition_decay", 0),
    **_each("dry_max_ngram top_n_sigma dynatemp_range", 0),
    **_each("cfg_scale guidance_scale length_penalty", 1),
    # vLLM and TabbyAPI: the prompt
    **_each("negative_prompt response_prefix documents", "", []),
    **_each("chat_template prompt_template truncate_prompt_tokens", ""),
    **_each("continue_final_message", False),
    **_each("add_special_tokens", True),
    # vLLM and TabbyAPI: the reply
    **_each("include_stop_str_in_output return_tokens_as_token_ids return_token_ids", False),
    **_each("return_token_strs", 0),
    **_each("include_reasoning", True),
    **_each("prompt_logprobs"),
}

_HARMLESS = {
    # Labels and hints, which leave the answer as it is.
    *_each("user metadata store service_tier safety_identifier request_id"),
    *_each("prompt_cache_key prompt_cache_options prompt_cache_retention"),
    *_each("generate_window speculative_ngram"),
    # These only tune a feature that is refused above.
    *_each("mirostat_tau mirostat_eta"),
}

_MAX_LOGGED_NAMES = 256
_logged_names: set[str] = set()


def select(body: Json, honoured: Collection[str], unsupported: Neutral = UNSUPPORTED) -> Json:
    """The honoured fields that are not null. Raises if another known field asks for something."""
    selected = {}
    for name, value in body.items():
        if value is None:
            continue
        if name in honoured:
            selected[name] = value
        elif name in unsupported:
            _require_neutral(name, value, unsupported[name])
        elif name not in _HARMLESS:
            _log_once(name, honoured)
    return selected


def _require_neutral(name: str, value: Any, neutral: tuple[Any, ...]) -> None:
    in_quotes = [to_json(each) for each in neutral if isinstance(each, int)]
    if value not in (*neutral, *in_quotes):
        cure = f"leave it out, or send {to_json(neutral[0])}" if neutral else "leave it out"
        raise InvalidRequestError(
            f"{name}: is not supported here; {cure}", name, "unsupported_parameter"
        )


def _log_once(name: str, honoured: Collection[str]) -> None:
    shown = quoted(name)
    if shown not in _logged_names and len(_logged_names) < _MAX_LOGGED_NAMES:
        _logged_names.add(shown)
        nearest = get_close_matches(shown[1:-1].lower(), honoured, n=1, cutoff=0.8)
        hint = f" The nearest known one is {nearest[0]}." if nearest else ""
        logger.warning(f"Ignoring the unknown request field %s.{hint}", shown)
