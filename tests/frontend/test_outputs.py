"""When chunks go out, what they hold, and how requests end."""

import asyncio
import random
import threading

import pytest

from exserve import (
    Chunk,
    GenerationError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
    Usage,
)
from exserve.engine.types import EngineCoreOutput, PrefillStats, TokenLogprobs
from exserve.status import TenantUsage
from tests.frontend.scripted import START, Reader, accepted, eventually, settle

pytestmark = pytest.mark.anyio

ONE_AN_HOUR = 1 / 3600


async def test_the_first_and_last_chunks_never_wait_for_the_stream_interval(scripted):
    service, engine = await scripted(max_chunks_per_s=ONE_AN_HOUR)
    spender = Reader(await accepted(service))
    for text in "abc":
        engine.step(engine.says(engine.sequences[0], text))
        await settle()
    assert spender.texts == ["a", "b"]

    reader = Reader(await accepted(service))
    for text in "wxy":
        engine.step(engine.says(engine.sequences[1], text))
        await settle()
    assert reader.texts == ["w"]
    engine.step(engine.says(engine.sequences[1], "z", finish_reason="length"))
    await settle()
    assert reader.texts == ["w", "xyz"]
    assert reader.task.done()


async def test_held_news_goes_out_without_another_step(scripted):
    service, engine = await scripted(max_chunks_per_s=20)
    reader = Reader(await accepted(service))
    for text in "abcd":
        engine.step(engine.says(engine.sequences[0], text))
        await settle()
    await eventually(lambda: "".join(reader.texts) == "abcd")


async def test_a_lone_stream_gets_every_step(scripted):
    service, engine = await scripted()
    reader = Reader(await accepted(service))
    for text in "abcdef":
        engine.step(engine.says(engine.sequences[0], text))
        await asyncio.sleep(0.005)
        await settle()
    assert reader.texts == list("abcdef")


async def test_many_streams_keep_within_the_budget_and_lose_nothing(scripted):
    service, engine = await scripted(max_chunks_per_s=1000)
    readers = [Reader(await accepted(service)) for _ in range(128)]
    clock = asyncio.get_running_loop().time
    began = clock()
    for step in range(50):
        reason = "length" if step == 49 else None
        engine.step(
            *(
                engine.says(sequence, str(sequence.id % 10), finish_reason=reason)
                for sequence in engine.sequences
            )
        )
        await asyncio.sleep(0.01)
    await asyncio.gather(*(reader.task for reader in readers))

    for sequence, reader in zip(engine.sequences, readers, strict=True):
        assert "".join(reader.texts) == str(sequence.id % 10) * 50
    # Each stream's first and last chunks are free, and one round is paid for afterwards.
    assert sum(len(reader.chunks) - 3 for reader in readers) <= 1000 * (clock() - began)


async def test_a_slow_reader_gets_one_merged_chunk(scripted):
    service, engine = await scripted()
    stream = await accepted(service)
    for text in "merged":
        engine.step(engine.says(engine.sequences[0], text))
        await settle()
    assert (await anext(stream)).text == "merged"


async def test_a_stop_string_ends_its_choice_alone_and_cancels_its_sequence(scripted):
    service, engine = await scripted()
    reader = Reader(await accepted(service, n=2, stop="FINISH"))
    first, second = engine.sequences
    for text in ("ok ", "FI", "NI", "SH", "already on its way"):
        engine.step(engine.says(first, text))
        await settle()
    assert engine.cancelled == [first.id]
    engine.step(engine.says(second, "FIN", finish_reason="length"))
    await reader.task

    answers = [(choice.text, choice.finish_reason) for choice in Chunk.merge(reader.chunks).choices]
    assert answers == [("ok ", "stop"), ("FIN", "length")]
    assert engine.cancelled == [first.id]


async def test_choices_wait_for_the_echo(scripted):
    service, engine = await scripted()
    reader = Reader(await accepted(service, prompt=[70, 71], n=2, echo=True, logprobs=0))
    scorer, other = engine.sequences
    logprobs = (TokenLogprobs(-1.0, ()),)
    engine.step(engine.says(other, "b", logprobs=logprobs))
    await settle()
    assert not reader.chunks

    start = START._replace(prompt_logprobs=(TokenLogprobs(-2.0, ()),))
    engine.step(engine.says(scorer, "a", logprobs=logprobs, start=start))
    await eventually(lambda: reader.chunks)
    assert [entry.logprob for entry in reader.chunks[0].echo.logprobs] == [None, -2.0]
    assert [choice.text for choice in reader.chunks[0].choices] == ["a", "b"]


async def test_usage_counts_the_prompt_once_and_every_choice(scripted):
    service, engine = await scripted()
    call = asyncio.create_task(service.generate({"prompt": [5, 6, 7], "n": 2}))
    await eventually(lambda: engine.sequences)
    first, second = engine.sequences
    engine.step(engine.says(first, "a", start=PrefillStats(2, 0.25, 0.5, ())))
    await asyncio.sleep(0.01)
    engine.step(
        engine.says(first, "b", finish_reason="length"),
        engine.says(second, "cde", finish_reason="stop"),
    )
    completion = await call
    assert [choice.text for choice in completion.choices] == ["ab", "cde"]
    assert completion.usage == Usage(prompt_tokens=3, completion_tokens=5, cached_tokens=2)
    assert (completion.timings.queue_s, completion.timings.prefill_s) == (0.25, 0.5)
    assert completion.timings.generation_s > 0


async def test_an_error_in_one_choice_ends_that_request_alone(scripted):
    service, engine = await scripted()
    doomed, bystander = Reader(await accepted(service, n=2)), Reader(await accepted(service))
    failing, sibling, other = engine.sequences
    engine.step(
        engine.says(sibling, "so far"),
        EngineCoreOutput(failing.id, error="out of luck"),
        engine.says(other, "fine", finish_reason="stop"),
    )
    with pytest.raises(GenerationError, match="out of luck"):
        await doomed.task
    await bystander.task
    assert doomed.chunks[0].choices[0].text == "so far"
    assert bystander.texts == ["fine"]
    assert engine.cancelled.count(sibling.id) == 1
    assert other.id not in engine.cancelled


async def test_a_full_queue_refuses_until_a_request_starts_or_leaves(scripted):
    service, engine = await scripted(limits={"max_waiting_requests": 2})
    streams = [await accepted(service), await accepted(service)]
    with pytest.raises(OverloadedError):
        await accepted(service)

    engine.step(engine.says(engine.sequences[0], "a"))
    streams.append(await accepted(service))
    with pytest.raises(OverloadedError):
        await accepted(service)

    await streams[1].aclose()
    with pytest.raises(InvalidRequestError):
        await accepted(service, n=0)
    assert await accepted(service)


async def test_a_request_being_tokenized_waits_without_blocking_others(
    scripted, tokenizer, monkeypatch
):
    service, engine = await scripted(limits={"max_waiting_requests": 1})
    running = Reader(await accepted(service))
    engine.step(engine.says(engine.sequences[0], "a"))
    gate = threading.Event()
    encode_segments = tokenizer.encode_segments
    monkeypatch.setattr(
        tokenizer, "encode_segments", lambda *args: gate.wait(60) and encode_segments(*args)
    )

    slow = asyncio.create_task(accepted(service))
    await settle()
    with pytest.raises(OverloadedError):
        await accepted(service)
    engine.step(engine.says(engine.sequences[0], "b", finish_reason="stop"))
    await running.task
    assert not slow.done()

    slow.cancel()
    await settle()
    gate.set()
    assert await accepted(service)
    assert len(engine.sequences) == 2


async def test_a_lost_engine_ends_open_requests_and_refuses_new_ones(scripted):
    service, engine = await scripted()
    started, queued = Reader(await accepted(service)), Reader(await accepted(service))
    engine.step(engine.says(engine.sequences[0], "a"))
    service.check_health()
    engine.fate.set_result("the engine melted")

    for call in (started.task, queued.task, service.generate({"prompt": "hi"})):
        with pytest.raises(UnavailableError, match="melted"):
            await call
    with pytest.raises(UnavailableError):
        service.check_health()
    assert started.texts == ["a"]
    assert engine.is_closed


@pytest.mark.parametrize("seed", range(10))
async def test_every_sequence_ends_exactly_once_whatever_happens(scripted, seed):
    rng = random.Random(seed)
    service, engine = await scripted(limits={"max_waiting_requests": 30})
    readers, finished = [], []
    for _ in range(30):
        readers.append(Reader(await accepted(service, n=rng.randint(1, 3), stop="!")))
        await settle()
        if rng.random() < 0.3:
            rng.choice(readers).task.cancel()
            await settle()
        held = [
            sequence
            for sequence in engine.sequences
            if sequence.id not in finished + engine.cancelled
        ]
        for sequence in rng.sample(held, len(held) // 2):
            reason = rng.choice([None, None, "length"])
            if reason and sequence.id not in engine.cancelled:
                finished.append(sequence.id)
            engine.step(engine.says(sequence, rng.choice("abc!"), finish_reason=reason))
    for reader in readers:
        reader.task.cancel()
    await settle()

    assert sorted(finished + engine.cancelled) == sorted(
        sequence.id for sequence in engine.sequences
    )
    assert len([await accepted(service) for _ in range(30)]) == 30


async def test_usage_is_counted_by_tenant_for_a_bounded_number_of_them(scripted, monkeypatch):
    monkeypatch.setattr("exserve.engine.frontend.outputs.MAX_TENANTS", 1)
    service, engine = await scripted()
    for tenant in "web", "", "other", "web":
        stream = await accepted(service, prompt=[70, 71], tenant=tenant)
        start = START._replace(num_cached_tokens=1)
        engine.step(engine.says(engine.sequences[-1], "abc", start=start))
        await stream.aclose()
    assert service.status().tenants == (
        TenantUsage("web", 2, 4, 2, 6),
        TenantUsage("*", 1, 2, 1, 3),
    )


async def test_resumed_output_that_was_cached_is_not_counted_as_cached_prompt(scripted):
    service, engine = await scripted()
    stream = await accepted(service, prompt=[70, 71])
    start = START._replace(num_cached_tokens=9)
    engine.step(engine.says(engine.sequences[0], "a", start=start))
    await stream.aclose()
    totals = service.status().totals
    assert (totals.num_prompt_tokens, totals.num_cached_tokens) == (2, 2)
