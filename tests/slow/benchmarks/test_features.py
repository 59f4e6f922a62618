"""The benchmarks of single features run, on a tiny model."""

import sys

import pytest
from transformers import AutoModelForCausalLM

from benchmarks import adapters, host_cache, speculation, structured
from tests.engine.families.test_recurrent import MODELS, build
from tests.support.tiny import write_tiny_model


@pytest.fixture
def table_of(tiny_folder, monkeypatch, capsys):
    def run(benchmark, *flags):
        model = str(tiny_folder)
        monkeypatch.setattr(sys, "argv", ["", model, "--model", model, "--repeats", "1", *flags])
        monkeypatch.setattr("gc.freeze", lambda: None)
        benchmark.main()
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
        return [line[2:-2].split(" | ") for line in lines[2:]]

    return run


def test_speculation_is_compared_with_plain_decoding(table_of):
    rows = table_of(speculation, "--streams", "1")
    assert [row[1] for row in rows] == ["none", "lookup", "none", "lookup", "draft model"]
    num_accepted, num_drafted = map(int, rows[-1][-2:])
    assert 0 < num_accepted <= num_drafted


def test_a_recurrent_model_is_given_drafts_too(table_of, tmp_path):
    model = build(AutoModelForCausalLM, MODELS["qwen3_5"])
    model.config.max_position_embeddings = 1024
    model.save_pretrained(tmp_path)
    rows = table_of(speculation, "--streams", "1", "--model", str(tmp_path))
    assert rows[-1][1] == "draft model"
    assert int(rows[-1][-1]) > 0


def test_a_round_of_each_kind_of_head_is_compared_with_a_plain_step(table_of, tmp_path):
    dense = write_tiny_model(tmp_path / "dense", num_hidden_layers=8)
    build(AutoModelForCausalLM, MODELS["qwen3_5"]).save_pretrained(hybrid := tmp_path / "hybrid")
    for folder, name in (dense, "EAGLE-3"), (hybrid, "MTP"):
        rows = table_of(speculation, "--streams", "1", "2", "--steps", "2", "--heads", str(folder))
        assert [row[1:3] for row in rows] == [[name, "1"], [name, "2"]]
        step_ms, round_ms, cost, _, speed = map(float, rows[0][3:])
        assert cost == pytest.approx(round_ms / step_ms, rel=0.05)
        assert speed == pytest.approx(2.952 / cost, abs=0.05)


def test_constrained_streams_are_compared_with_free_ones(table_of):
    free, half = table_of(structured, "--streams", "2")
    assert (free[0], free[2], half[0]) == ("0", "1.000", "1")


def test_a_swapped_conversation_is_compared_with_a_recomputed_one(tiny_folder, monkeypatch, capsys):
    flags = ["--context=600", "--host-cache=16MiB", "--streams=1", "--output-len=8", "--repeats=1"]
    monkeypatch.setattr(sys, "argv", ["", "--model", str(tiny_folder), *flags])
    monkeypatch.setattr("gc.freeze", lambda: None)
    host_cache.main()
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    cached, swapped_out = ([int(line.split(" | ")[i]) for line in lines[2:]] for i in (1, 2))
    assert cached[0] < 300 < 568 <= min(cached[1:])
    assert swapped_out[0] == 0 <= swapped_out[1] < 100 < 300 < swapped_out[2]


@pytest.mark.parametrize("late", [[], ["--late"]])
def test_mixed_adapters_are_compared_with_none(late, tiny_folder, monkeypatch, capsys):
    flags = ["--model", str(tiny_folder), "--streams", "2", "--repeats", "1", "--adapters", "2"]
    monkeypatch.setattr(sys, "argv", ["", *flags, *late])
    monkeypatch.setattr("gc.freeze", lambda: None)
    adapters.main()
    printed = capsys.readouterr().out
    assert ("The first adapter took" in printed) == bool(late)
    lines = [line for line in printed.splitlines() if line.startswith("|")]
    names = [line.split(" | ")[1] for line in lines[2:]]
    assert names == ["none", "2 of rank 16, unused", "2 of rank 16, mixed"]
