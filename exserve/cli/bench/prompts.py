"""Prompts that no cache has seen."""

import random

# Each is one token in the usual vocabularies, so a prompt's length needs no tokenizer.
_WORDS = """
air animal answer apple art baby bank bed bird blood blue boat body book box boy bread bridge
brother building car castle cat chair child church city class cloud coat cold color corner country
cup dark day doctor dog door dream earth egg evening eye face family farm father field fire fish
floor flower food forest friend game garden girl glass gold grass green ground hair hand hat head
heart hill home horse hour house ice island key king kitchen lake land letter light machine market
milk money moon morning mother mountain music name night ocean office paper park picture plant
queen rain red river road rock room salt sand school sea ship shop sister sky snow song star stone
storm street summer sun table teacher town train tree village voice wall water wind window winter
""".split()  # noqa: SIM905
_TASK = "\nWrite a very long story that uses all of those words."
_TASK_TOKENS = 13


def draw_prompt(rng: random.Random, num_tokens: int) -> str:
    """The random words come first, so two prompts share only what a chat template puts before.

    The task is for servers that cannot be told to ignore the end of a reply.
    """
    return " ".join(rng.choices(_WORDS, k=num_tokens - _TASK_TOKENS)) + _TASK
