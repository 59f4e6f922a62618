import random

from benchmarks.cluster import free_port


def test_a_port_that_was_given_out_is_not_given_again_before_it_is_opened(monkeypatch):
    first, draw = free_port(), random.SystemRandom().randrange
    repeats = [first]
    monkeypatch.setattr(
        random.SystemRandom, "randrange", lambda _, *ends: repeats.pop() if repeats else draw(*ends)
    )
    assert free_port() != first
    assert not repeats
