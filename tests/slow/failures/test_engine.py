"""A real replica whose queue is full, or whose engine or one of whose ranks dies."""

import openai
import psutil
import pytest
from ray import serve

import exserve
from benchmarks.paced import paced_model
from exserve.deployments.app import build
from tests.support.serving import CLIENT_OPTIONS, wait_until

REQUEST = {"model": "tiny", "prompt": "a", "extra_body": {"ignore_eos": True}}
POISON = [5] * 1000
"""Its prefill takes 50 s, which is time enough to kill the engine."""


@pytest.fixture(scope="module")
def client(ray_cluster, tiny_folder):
    limits = {"max_waiting_requests": 1}
    model = paced_model(tiny_folder, token_s=0.05, max_batch_size=1, limits=limits)
    app = build({"models": {"tiny": model}, "ingress": {"replicas": 1}})
    serve.run(app, name="fragile", route_prefix="/fragile")
    with openai.OpenAI(base_url=f"{ray_cluster.url}/fragile/v1", **CLIENT_OPTIONS) as client:
        yield client
    serve.delete("fragile")


@pytest.fixture
def engine(client):
    return psutil.Process(exserve.connect("tiny", app_name="fragile").status().engine_pid)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_a_429_until_it_has_room(client, engine, stream):
    engine.suspend()
    try:
        queued = client.completions.create(**REQUEST, max_tokens=2, stream=True)
        with pytest.raises(openai.RateLimitError) as refusal:
            client.completions.create(**REQUEST, max_tokens=2, stream=stream)
    finally:
        engine.resume()
    assert refusal.value.response.headers["Retry-After"] == "1"
    assert list(queued)[-1].choices[0].finish_reason == "length"
    assert client.completions.create(**REQUEST, max_tokens=2).usage.completion_tokens == 2


def test_a_request_that_two_engines_die_of_ends_with_an_error_event(client, engine):
    stream = client.completions.create(**REQUEST | {"prompt": POISON}, stream=True)
    engine.kill()
    llm = exserve.connect("tiny", app_name="fragile")
    wait_until(lambda: llm.status().engine_pid != engine.pid)
    wait_until(lambda: llm.status().totals.num_failovers)
    psutil.Process(llm.status().engine_pid).kill()
    with pytest.raises(openai.APIError, match=r"may be the cause.*engine was killed") as failure:
        list(stream)
    assert failure.value.code == "unavailable"


def test_a_stream_outlives_a_rank_of_its_replica(ray_cluster, tiny_folder, request):
    settings = {"model": str(tiny_folder), "device": "cpu", "cache_tokens": 1024}
    model = exserve.ModelReplica.options(name="m").bind(settings | {"tensor_parallel": 2})
    request.addfinalizer(lambda: serve.delete("sharded"))
    serve.run(model, name="sharded", route_prefix=None)
    llm = exserve.connect("m", app_name="sharded")
    fields = {"prompt": "Once", "max_tokens": 100, "ignore_eos": True, "seed": 1}
    engine = psutil.Process(llm.status().engine_pid)
    (rank,) = engine.children()

    stream = llm.stream(fields)
    first = next(stream)
    rank.kill()
    answer = exserve.Chunk.merge([first, *stream])

    status = llm.status()
    assert status.engine_pid != engine.pid
    assert status.totals.num_failovers == 1
    assert answer.token_ids == llm.generate(fields).token_ids


def test_a_deterministic_stream_keeps_its_bits_across_a_failover(ray_cluster, tiny_folder, request):
    settings = {"model": str(tiny_folder), "device": "cpu", "cache_tokens": 1024}
    model = exserve.ModelReplica.options(name="m").bind(settings | {"deterministic": True})
    request.addfinalizer(lambda: serve.delete("exact"))
    serve.run(model, name="exact", route_prefix=None)
    llm = exserve.connect("m", app_name="exact")
    fields = {"prompt": "Once", "max_tokens": 400, "ignore_eos": True, "seed": 1, "logprobs": 3}
    (whole,) = llm.generate(fields).choices
    engine = psutil.Process(llm.status().engine_pid)

    stream = llm.stream(fields)
    begun = [next(stream)]
    while len(exserve.Chunk.merge(begun).token_ids) < 20:
        begun.append(next(stream))
    engine.kill()
    (resumed,) = exserve.Chunk.merge([*begun, *stream]).choices

    assert llm.status().totals.num_failovers == 1
    assert len(whole.logprobs) == 400
    assert resumed.logprobs == whole.logprobs
