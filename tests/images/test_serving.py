"""Images through each API, to a real engine, and by URL from a server of the test's own."""

import asyncio
import base64
import subprocess
import sys

import anthropic
import openai
import pytest
from aiohttp import web
from PIL import Image
from torch import zeros

import exserve
from exserve.client.streams import ChunkStream
from exserve.config import ModelConfig
from exserve.engine.frontend import images
from exserve.engine.frontend.image_urls import fetch
from exserve.errors import ConfigError
from tests.engine.lora.writing import edit_adapter, write_adapter
from tests.frontend.conftest import checkpoint, scripted, tokenizer  # noqa: F401
from tests.images.support import FAMILIES, file_of, picture, says, url_of
from tests.ingress.harness import App
from tests.ingress.sdks import anthropic_client, openai_client
from tests.support.serving import free_port

pytestmark = pytest.mark.anyio

PNG = file_of(picture(70, 41))
BAD = [
    (b"%PDF-1.7", "not a whole PNG"),
    (PNG[:-200], "cut short"),
    (file_of(Image.new("1", (9000, 9000))), "9000 x 9000 pixels"),
    (bytes(2**20 + 1), "over the limit"),
]


@pytest.fixture(scope="module")
def host():
    return f"127.0.0.1:{free_port()}"


@pytest.fixture(scope="module")
def settings(tiny, host, tmp_path_factory):
    folder, root = tiny("qwen3_vl")[0], tmp_path_factory.mktemp("adapters")
    adapters = {name: write_adapter(root / name, folder, ("q_proj", "qkv")) for name in "ab"}
    untrained = {f"model.visual.blocks.{n}.attn.qkv.lora_B.weight": zeros(96, 4) for n in (0, 1)}
    edit_adapter(adapters["b"], untrained)
    return {
        "adapters": {"with_tower": str(adapters["a"]), "for_text": str(adapters["b"])},
        "model": str(folder),
        "device": "cpu",
        "cache_tokens": "2k",
        "allowed_media_domains": [host],
        "limits": {"max_image_bytes": "1MiB"},
        "defaults": {"temperature": 0, "max_tokens": 12, "ignore_eos": True},
    }


@pytest.fixture(scope="module")
def llm(settings):
    with exserve.LLM(**settings) as llm:
        yield llm


@pytest.fixture
def app(llm):
    """The real ingress, before the `LLM`'s engine."""

    async def open_(request):
        chunks = aiter(llm.astream(request))
        first = await anext(chunks)

        async def produce(on_chunk):
            for chunk in exserve.Chunk(), first:
                on_chunk(chunk)
            async for chunk in chunks:
                on_chunk(chunk)

        (stream := ChunkStream(produce)).start()
        return stream

    app = App()
    app.model.open, app.model.generate, app.model.tokenize = open_, llm.agenerate, llm.atokenize
    return app


@pytest.fixture
async def site(host):
    """The paths that it has been asked for. It also listens on a port that is not listed."""
    asked, other_port = [], free_port()
    moves = {"/moved": "/a.png", "/loop": "/loop", "/file": "file:///a.png"}
    moves["/away"] = f"http://127.0.0.1:{other_port}/secret"

    async def answer(request):
        asked.append(request.path)
        if request.path in moves:
            return web.Response(status=302, headers={"Location": moves[request.path]})
        if request.path == "/endless":
            await (response := web.StreamResponse()).prepare(request)
            while True:
                await response.write(bytes(2**16))
        if request.path == "/slow":
            await asyncio.Event().wait()
        return web.Response(body=PNG, status=200 if request.path == "/a.png" else 404)

    await (runner := web.ServerRunner(web.Server(answer, handler_cancellation=True))).setup()
    for port in int(host.partition(":")[2]), other_port:
        await web.TCPSite(runner, "127.0.0.1", port).start()
    yield asked
    await runner.cleanup()


async def chat(app, data, stream):
    create = openai_client(app).chat.completions.create
    reply = await create(model="org/model", messages=[says(data, "What?")], stream=stream)
    if stream:
        return "".join([each.choices[0].delta.content or "" async for each in reply])
    return reply.choices[0].message.content


async def responses(app, data, stream):
    content = [{"type": "input_image", "image_url": url_of(data), "detail": "auto"}]
    content.append({"type": "input_text", "text": "What?"})
    create = openai_client(app).responses.create
    reply = await create(
        model="org/model", input=[{"role": "user", "content": content}], stream=stream
    )
    return ([each async for each in reply][-1].response if stream else reply).output_text


def anthropic_messages(data):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    content = [{"type": "image", "source": source}, {"type": "text", "text": "What?"}]
    return {"model": "org/model", "messages": [{"role": "user", "content": content}]}


async def messages(app, data, stream):
    create = anthropic_client(app).messages.create
    reply = await create(**anthropic_messages(data), max_tokens=12, stream=stream)
    if stream:
        return "".join([e.delta.text async for e in reply if e.type == "content_block_delta"])
    return reply.content[0].text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", [chat, responses, messages])
async def test_each_api_answers_an_image_and_refuses_a_bad_one(api, stream, app, llm):
    expected = await llm.agenerate(messages=[says(PNG, "What?")])
    assert await api(app, PNG, stream) == expected.text != ""
    assert await api(app, file_of(picture(70, 41, seed=1)), stream) != expected.text
    sdk = anthropic if api is messages else openai
    for data, words in BAD:
        with pytest.raises(sdk.BadRequestError, match=words) as caught:
            await api(app, data, stream)
        error = caught.value.response.json()
        assert error["error"]["type"] == "invalid_request_error"
        assert (error.get("type") == "error") == (api is messages)


async def test_an_images_tokens_are_counted_and_cached(app, llm):
    await llm.agenerate(messages=[says(PNG, "What?")])
    usage = (await llm.agenerate(messages=[says(PNG, "What?")])).usage
    counted = await anthropic_client(app).messages.count_tokens(**anthropic_messages(PNG))
    assert counted.input_tokens == usage.prompt_tokens == usage.cached_tokens + 1 > 45
    assert llm.status().takes_images


async def test_an_adapter_that_was_trained_with_the_tower_takes_only_text(llm):
    async def reply(adapter, *parts):
        return (await llm.agenerate(messages=[says(*parts)], adapter=adapter)).token_ids

    assert await reply("with_tower", "Hi") == await reply("for_text", "Hi")
    assert await reply("for_text", PNG) != await reply(None, PNG)
    with pytest.raises(exserve.InvalidRequestError, match="adapts the vision tower"):
        await reply("with_tower", PNG)


def by_url(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


async def test_an_image_is_fetched_from_a_listed_host(llm, site, host):
    fetched = await llm.agenerate(messages=by_url(f"http://{host}/moved"))
    assert fetched.token_ids == (await llm.agenerate(messages=[says(PNG)])).token_ids
    assert site == ["/moved", "/a.png"]


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("away", "redirects to a host that is not among"),
        ("file", "redirects to a host that is not among"),
        ("loop", "redirects more than 5 times"),
        ("missing?signature=x", "answered 404$"),
        ("endless", "over the limit of 1,048,576 bytes"),
        ("slow", "not fetched within"),
    ],
)
async def test_a_fetch_that_goes_wrong_is_a_refusal(path, words, llm, site, host, monkeypatch):
    if path == "slow":
        monkeypatch.setattr(images, "FETCH_TIMEOUT_S", 0.1)
    with pytest.raises(exserve.InvalidRequestError, match=words):
        await llm.agenerate(messages=by_url(f"http://{host}/{path}"))
    assert "/secret" not in site


async def test_a_deadline_ends_a_fetch(llm, site, host):
    with pytest.raises(exserve.DeadlineError):
        await llm.agenerate(messages=by_url(f"http://{host}/slow"), deadline_s=0.2)


async def test_no_other_host_is_asked(site, host):
    port = host.partition(":")[2]
    for url, hosts in [
        (f"http://{host}/a.png", []),
        (f"http://{host}/a.png", ["127.0.0.1"]),
        (f"http://localhost:{port}/a.png", [host]),
        (f"http://listed.invalid:{port}@{host}/a.png", [f"listed.invalid:{port}"]),
    ]:
        with pytest.raises(ValueError, match="allowed_media_domains"):
            await fetch(url, hosts, 2**20)
    with pytest.raises(ValueError, match="not valid"):
        await fetch("http://[]@", [host], 2**20)
    assert site == []


def test_hosts_are_read_as_people_write_them():
    def hosts(given):
        return ModelConfig.parse({"model": "m", "allowed_media_domains": given})

    assert hosts("A.example, [::1]:80").allowed_media_domains == ("a.example", "[::1]:80")
    for bad in "https://a.example", "*.example", "a.example:99999", "":
        with pytest.raises(ConfigError, match="expected a host"):
            hosts([bad])


async def test_a_model_for_text_refuses_an_image(scripted):  # noqa: F811
    service, _ = await scripted()
    for call in service.generate, service.tokenize:
        with pytest.raises(exserve.InvalidRequestError, match="since it has no vision tower"):
            await call({"messages": [says(PNG)]})


def test_the_replica_counts_an_images_tokens_without_torch(tiny):
    program = """
import sys
from exserve.engine.text.tokenizer_files import import_transformers_without_torch
import_transformers_without_torch()
import exserve.engine.frontend.service, exserve.engine.vision.decoding
from exserve.config import ModelConfig
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.vision.base import open_vision
for folder in sys.argv[1:]:
    assert open_vision(Checkpoint.open(folder), ModelConfig(model=folder)).layout(40, 30).runs
sys.exit("torch" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", program, *(tiny(n)[0] for n in FAMILIES)], check=True)
