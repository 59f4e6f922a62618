"""`exserve batch`. Most tests share one engine, and run the command's function in this process."""

import asyncio
import json
import random
import sys
import tracemalloc
from contextlib import closing, nullcontext
from unittest.mock import AsyncMock, Mock

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

import exserve
from exserve.cli import batch as command
from exserve.cli import batch_files
from exserve.cli.batch_files import Line, Output, read_lines
from exserve.cli.settings import Flags
from exserve.engine.frontend.defaults import Defaults
from tests.cli.commands import Command
from tests.engine.lora.writing import write_adapter


def entry(number, url="/v1/completions", **fields):
    source = {"messages": [{"role": "user", "content": "Hi"}]} if "chat" in url else {}
    body = (source or {"prompt": f"{number} é\u2028"}) | {"max_tokens": 3, "temperature": 0}
    line = {"custom_id": f"q{number}", "method": "POST", "url": url, "body": body | fields}
    return json.dumps(line, ensure_ascii=False)


def rows_of(path):
    return list(map(json.loads, path.read_bytes().splitlines()))


def answers(rows):
    return [(row["id"], row["custom_id"], row["response"]["body"]["choices"]) for row in rows]


LINES = list(map(entry, range(5)))
CLEAN = "".join(f"{line}\n" for line in LINES)


@pytest.fixture(scope="module")
def llm(tiny_folder, tmp_path_factory):
    adapters = {"sql": write_adapter(tmp_path_factory.mktemp("sql") / "sql", tiny_folder)}
    with exserve.LLM(tiny_folder, device="cpu", cache_tokens=2048, adapters=adapters) as llm:
        yield llm


@pytest.fixture
def run(llm, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "_open_model", lambda *_: nullcontext(llm))

    def run(content, name="out.jsonl"):
        source = tmp_path / "in.jsonl"
        source.write_bytes(content if isinstance(content, bytes) else content.encode())
        command.batch("tiny", source, tmp_path / name, Flags())
        return rows_of(tmp_path / name)

    return run


def test_rows_have_openai_s_shapes_in_the_order_of_the_lines(run, llm):
    long = entry(0, prompt="Hi", max_tokens=40, ignore_eos=True, stream=True, model="tiny")
    lines = [long, entry(1, "/chat/completions"), entry(2, prompt=["a", "b"], n=2)]
    rows = run("\n".join(lines))
    assert [(row["custom_id"], row["error"]) for row in rows] == [(f"q{n}", None) for n in range(3)]
    first, chat, several = (row["response"]["body"] for row in rows)
    expected = llm.generate("Hi", max_tokens=40, ignore_eos=True, temperature=0).text
    assert Completion.model_validate(first).choices[0].text == expected
    assert ChatCompletion.model_validate(chat).model == "tiny"
    assert [choice["index"] for choice in several["choices"]] == [0, 1, 2, 3]


def test_a_body_s_model_picks_an_adapter(run):
    base, adapted, typo = run("\n".join(entry(0, model=m, logprobs=0) for m in (None, "sql", "sq")))
    assert answers([base])[0][2] != answers([adapted])[0][2]
    assert typo["response"]["status_code"] == 404


@pytest.mark.anyio
@pytest.mark.parametrize("model", [None, "tiny", "sql"])
async def test_a_default_adapter_applies_as_it_does_over_http(model, tmp_path):
    """The ingress leaves `adapter` out unless `model` names one."""
    client = Mock(agenerate=AsyncMock(side_effect=exserve.InvalidRequestError("enough")))
    (source := tmp_path / "in.jsonl").write_bytes(entry(0, model=model).encode())
    (line,) = read_lines(source)
    await command._Answerer(client, "tiny", ("sql", "own")).answer(line)
    (sent,) = client.agenerate.call_args.args[0]
    defaults = Defaults(Mock(generation_config=False, defaults={"adapter": "own"}), tmp_path)
    assert defaults.apply(sent).adapter == ("sql" if model == "sql" else "own")


def test_a_bad_line_gets_an_error_row_and_stops_nothing(run, monkeypatch, capsys):
    monkeypatch.setattr(batch_files, "MAX_LINE_LENGTH", 1000)
    monkeypatch.setattr(command, "MAX_LINE_LENGTH", 1000)
    bad = {
        b'{"custom_id": "cut': (None, "line 2: is not valid JSON"),
        b"[1]": (None, "line 3: should be a JSON object"),
        b'{"custom_id": "caf\xe9"}': (None, "line 4: is not valid text"),
        b'{"url": "/v1/completions", "body": {}}': (None, "custom_id"),
        b'{"custom_id": 7, "url": "/v1/completions"}': (7, "body"),
        entry(1, prompt="a " * 2000).encode(): (None, "is longer than 1,000 bytes"),
        entry(2, "/v1/images").encode(): ("q2", "url: should be one of"),
        entry(3).replace("POST", "GET").encode(): ("q3", "method"),
        entry(4, top_p=2).encode(): ("q4", "top_p"),
        entry(5, allowed_token_ids=[10**6]).encode(): ("q5", "allowed_token_ids"),
    }
    first, *rows, last = run(b"\n".join([entry(0).encode(), *bad, entry(9).encode()]))
    assert (first["error"], last["error"], last["custom_id"]) == (None, None, "q9")
    for row, (custom_id, message) in zip(rows, bad.values(), strict=True):
        assert row["custom_id"] == custom_id
        assert message in row["error"]["message"]
    assert rows[-1]["response"]["status_code"] == 400
    *_, hint, total = capsys.readouterr().err.splitlines()
    assert hint == "The first error is in row 2"
    assert total.endswith("has 12 rows, 10 with errors")


def test_a_json_array_is_refused_as_a_whole(tmp_path):
    (tmp_path / "in.json").write_text(json.dumps(list(map(json.loads, LINES)), indent=2))
    with pytest.raises(exserve.ConfigError, match="make it JSON Lines"):
        command.batch("never loaded", tmp_path / "in.json", tmp_path / "out.jsonl", Flags())


@pytest.mark.parametrize(
    ("given", "flag"),
    [({"cache_bits": "8"}, "--cache-bits"), ({"deterministic": False}, "--no-deterministic")],
)
def test_a_deployed_model_takes_no_settings(tmp_path, given, flag):
    (source := tmp_path / "in.jsonl").write_text(CLEAN)
    with pytest.raises(exserve.ConfigError, match=f"{flag}: with --address, the model runs"):
        command.batch("tiny", source, tmp_path / "out.jsonl", Flags(**given), address="")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", " \n\t\n\n"),
        "\n\ufeff".join(LINES),
    ],
    ids=["bom", "utf-16", "cr", "empty lines", "joined"],
)
def test_a_file_as_people_save_it_gives_the_same_rows(run, content):
    assert answers(run(content)) == answers(run(CLEAN, "clean.jsonl"))


def test_an_output_that_was_cut_anywhere_is_completed(run, tmp_path):
    expected, path, rng = answers(run(CLEAN)), tmp_path / "out.jsonl", random.Random(0)
    whole = path.read_bytes()
    first = whole.index(b"\n")
    for size in 0, 3, first, first + 1, len(whole), *rng.sample(range(len(whole)), 5):
        path.write_bytes(whole[:size] + rng.choice([b"", b"\0" * 99]) * (size < len(whole)))
        assert answers(run(CLEAN)) == expected
        assert path.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, size) + 1])
    assert answers(run(CLEAN + entry(5)))[:5] == expected


def test_another_run_s_output_is_left_alone(run, tmp_path):
    run(CLEAN)
    path = tmp_path / "out.jsonl"
    whole = path.read_bytes()
    for before, content in (whole, CLEAN.replace("3 é", "x")), (whole, LINES[0]), (b"notes", CLEAN):
        path.write_bytes(before)
        with pytest.raises(exserve.ConfigError, match="no run to resume"):
            run(content)
        assert path.read_bytes() == before
    with pytest.raises(exserve.ConfigError, match="is the input too"):
        run(CLEAN, "in.jsonl")
    with closing(Output(path)), pytest.raises(exserve.ConfigError, match="another run is writing"):
        run(CLEAN)


def test_memory_is_bounded_however_long_one_answer_takes(monkeypatch):
    monkeypatch.setattr(command, "_MAX_HELD_BYTES", 2**18)
    num_read, written = 0, []

    def lines():
        nonlocal num_read
        for num_read in range(1, 3001):
            assert num_read - len(written) <= 2**18 // 2000 + 8
            yield Line(num_read, "", b"")

    async def answer(line):
        for _ in range(500 if line.number % 1000 == 1 else 0):
            await asyncio.sleep(0)
        return b"%1000d" % line.number

    asyncio.run(command._in_order(lines(), answer, lambda row: written.append(int(row)), 8))
    assert written == list(range(1, 3001))


def test_resuming_takes_no_more_memory_for_a_longer_file(tmp_path):
    def peak(num_lines):
        source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
        source.write_text("{}\n" * num_lines)
        rows = (batch_files.encode_row(line, None, None, None) for line in read_lines(source))
        target.write_bytes(b"".join(rows))
        tracemalloc.start()
        try:
            command.batch("never loaded", source, target, Flags())
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # Other threads are traced too, and growth would show in every run.
    longer = min(peak(6000) for _ in range(3))
    assert peak(1000) + 8 * 5000 > longer  # Less than a pointer for each further line.


def test_the_command_resumes_after_it_or_its_engine_is_killed(tmp_path, tiny_folder):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = (entry(n, model="gpt-4o", max_tokens=20, ignore_eos=True) for n in range(60))
    source.write_text("\n".join(lines))
    argv = [sys.executable, "-m", "exserve", "batch", tiny_folder, source, target]

    def has_grown(size):
        return lambda: target.exists() and target.stat().st_size > size

    with Command(tmp_path, *argv, "--concurrency", 1) as first:
        first.wait_for(has_grown(0))
        first.process.kill()
    with Command(tmp_path, *argv, "--concurrency", 1) as second:
        second.wait_for(has_grown(target.stat().st_size))
        second.find("exserve.engine.worker")[0].kill()
        assert second.finish() == 1
        assert second.errors[-1].endswith("run the same command to resume")
    before = target.read_bytes()
    with Command(tmp_path, *argv) as third:
        assert third.finish() == 0
        assert not any("PyTorch was not found" in line for line in third.errors)
    assert target.read_bytes().startswith(before)
    rows = [(row["custom_id"], row["error"]) for row in rows_of(target)]
    assert rows == [(f"q{n}", None) for n in range(60)]
