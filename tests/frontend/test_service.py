"""The service over a real engine process and the tiny model."""

import asyncio

import pytest

from exserve import Chunk, InvalidRequestError, ModelConfig
from exserve.engine.frontend.service import ModelService
from tests.frontend.scripted import accepted, eventually

pytestmark = pytest.mark.anyio

SAMPLED = {
    "prompt": "Once upon a time",
    "max_tokens": 24,
    "seed": 7,
    "temperature": 1.2,
    "repetition_penalty": 1.3,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.5,
    "ignore_eos": True,
}


@pytest.fixture(scope="module")
async def service(tiny_folder):
    config = ModelConfig(model=str(tiny_folder), device="cpu", cache_tokens=8192)
    service = await ModelService.start(config)
    yield service
    await service.close()


def resume_points(chunk):
    return [
        {"index": choice.index, "token_ids": choice.token_ids, "record": choice.record}
        for choice in chunk.choices
    ]


async def test_a_stream_joins_to_the_unstreamed_answer(service):
    request = SAMPLED | {"n": 3, "logprobs": 2, "echo": True}
    whole = await service.generate(request)
    joined = Chunk.merge([chunk async for chunk in service.stream(request)])
    assert [(c.text, c.token_ids) for c in joined.choices] == [
        (c.text, c.token_ids) for c in whole.choices
    ]
    assert len({choice.token_ids for choice in whole.choices}) == 3
    assert joined.echo.text == SAMPLED["prompt"]
    assert len(joined.logprobs) == 24
    assert joined.usage.completion_tokens == 72


async def test_choice_0_does_not_depend_on_n(service):
    alone, among = await service.generate(SAMPLED), await service.generate(SAMPLED | {"n": 4})
    assert alone.token_ids == among.token_ids


async def test_a_stream_cut_at_any_chunk_resumes_to_the_whole(service):
    request = SAMPLED | {"n": 2, "min_tokens": 2}
    unstopped = await service.generate(request)
    # Only one of the choices will stop early, so some cuts fall after its end.
    word = next(each for each in unstopped.text[20:].split("\ufffd") if len(each) >= 4)
    request["stop"] = word[:4]
    chunks = [chunk async for chunk in service.stream(request)]
    whole = Chunk.merge(chunks)
    assert [choice.finish_reason for choice in whole.choices] == ["stop", "length"]

    for cut in range(1, len(chunks) + 1):
        before = Chunk.merge(chunks[:cut])
        after = await service.generate(request | {"resume": resume_points(before)})
        resumed = Chunk.merge([before, after])
        assert resumed.choices == whole.choices
        assert resumed.usage.total_tokens == whole.usage.total_tokens


async def test_an_answer_resumes_from_any_token(service):
    request = SAMPLED | {"echo": True}
    whole = await service.generate(request)
    record = (await anext(await accepted(service, ignore_eos=True))).choices[0].record
    for cut in range(25):
        point = {"token_ids": whole.token_ids[:cut], "record": record}
        rest = await service.generate(request | {"resume": [point]})
        assert (rest.token_ids, rest.finish_reason) == (whole.token_ids[cut:], "length")
        assert rest.echo is None


async def test_a_deterministic_answer_resumes_bit_for_bit(tiny_folder):
    """Under another salt nothing is cached, as on another replica."""
    config = ModelConfig(model=str(tiny_folder), device="cpu", cache_tokens=512, deterministic=True)
    request, service = SAMPLED | {"logprobs": 3}, await ModelService.start(config)
    try:
        whole = await service.generate(request)
        record = whole.choices[0].record.removesuffix(b"length")
        point = {"token_ids": whole.token_ids[:11], "record": record}
        rest = await service.generate(request | {"resume": [point], "cache_salt": "other"})
    finally:
        await service.close()
    assert len(rest.choices[0].logprobs) == 13
    assert rest.choices[0].logprobs == whole.choices[0].logprobs[11:]


async def test_prefixes_are_reused_only_under_the_same_salt(service):
    async def num_cached(salt):
        request = {"prompt": list(range(100, 700)), "max_tokens": 1, "cache_salt": salt}
        return (await service.generate(request)).usage.cached_tokens

    assert await num_cached("alice") == 0
    assert await num_cached("alice") >= 512
    assert await num_cached("bob") == 0
    assert await num_cached("") == 0


async def test_odd_requests_harm_no_other(service):
    expected = await service.generate(SAMPLED)
    bystander = asyncio.create_task(service.generate(SAMPLED))
    for odd in ({"prompt": "a", "logit_bias": {1000: 1}}, {"prompt": ""}, {"promt": "a"}, "a"):
        with pytest.raises(InvalidRequestError):
            await service.generate(odd)
    scored = await service.generate(
        {"prompt": [5, 6], "echo": True, "logprobs": 1, "max_tokens": 0}
    )
    assert (scored.token_ids, scored.finish_reason) == ((), "length")
    assert scored.echo.logprobs[1].logprob < 0
    assert (await bystander).choices == expected.choices


async def test_an_answer_ends_where_the_context_does(service):
    room = 3
    prompt = [5] * (service.status().context_len - room)
    completion = await service.generate({"prompt": prompt, "min_tokens": 99, "max_tokens": 99})
    assert (len(completion.token_ids), completion.finish_reason) == (room, "length")


async def test_cancelling_frees_the_pages_and_wedges_nothing(service):
    stream = await accepted(service, n=8, ignore_eos=True)
    await anext(stream)
    assert service.status().num_used_pages > 0
    await stream.aclose()
    await stream.aclose()
    await eventually(lambda: service.status().num_used_pages == 0)
    assert len((await service.generate(SAMPLED)).token_ids) == 24


async def test_tokenize_and_detokenize_are_inverses(service):
    ids = await service.tokenize({"messages": [{"role": "user", "content": "猫"}]})
    assert (
        await service.detokenize(ids) == "<|im_start|>user\n猫<|im_end|>\n<|im_start|>assistant\n"
    )
    for bad in (None, 5, "abc", [1.5], [1000]):
        with pytest.raises(InvalidRequestError, match=r"^tokens: "):
            await service.detokenize(bad)


async def test_tokenizing_alone_has_a_stated_limit(scripted):
    service, _ = await scripted()
    assert len(await service.tokenize({"prompt": "7." * 500})) > 64
    with pytest.raises(InvalidRequestError, match="the limit is 262144 tokens"):
        await service.tokenize({"prompt": "7" * 2**23})
    with pytest.raises(InvalidRequestError, match="at most 262144"):
        await service.detokenize([5] * (2**18 + 1))
