import pytest

from exserve.config import IngressConfig
from exserve.deployments.ingress import auth
from exserve.errors import ConfigError
from tests.ingress.harness import CHAT, COMPLETIONS, HELLO, App
from tests.ingress.sockets import Socket, handshake, session

pytestmark = pytest.mark.anyio

TWO_KEYS = "ann: secret-a\nbob: secret-b"
PAGE = "https://chat.example"
PREFLIGHT = {
    "access-control-request-method": "POST",
    "access-control-request-headers": "authorization,content-type,x-stainless-os",
}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


async def tenant_of(app, key):
    """Or the status, if the key is refused."""
    answer = await app.post(CHAT, HELLO, headers=bearer(key))
    return app.model.requests[-1].tenant if answer.status == 200 else answer.status


@pytest.fixture
def key_file(tmp_path, monkeypatch):
    monkeypatch.setattr(auth, "REREAD_S", 0)
    path = tmp_path / "keys"
    path.write_text(TWO_KEYS)
    return path


async def test_a_key_has_its_name_or_one_made_from_its_digest(key_file):
    key_file.write_bytes(
        b"\xef\xbb\xbfann: a1\r\n\r\n# a comment\n#bob: b\n  ann:  a2  \nbare:key\n"
    )
    app = App(api_key="other\n", api_key_file=str(key_file))
    assert [await tenant_of(app, key) for key in ["a1", "a2"]] == ["ann", "ann"]
    for wrong in ["b", "#bob: b", "# a comment", "ann", "ann: a1", "key", ""]:
        assert await tenant_of(app, wrong) == 401
    unnamed = {await tenant_of(app, key) for key in ["other", "bare:key"]}
    assert [len(name.removeprefix("key-")) for name in unnamed] == [12, 12]


async def test_a_lone_key_is_not_taken_for_a_comment():
    assert (await App(api_key="#k").get("/status", headers=bearer("#k"))).status == 200


async def test_the_tenant_is_the_keys_for_every_prompt_whatever_the_body_says():
    body = {"prompt": ["a", "b"], "tenant": "bob", "priority": -3, "cache_salt": "s"}
    app, keyless = App(api_key=TWO_KEYS), App()
    await app.post(COMPLETIONS, body, headers=bearer("secret-a"))
    await keyless.post(COMPLETIONS, body)
    stamps = [(r.tenant, r.priority, r.cache_salt) for r in app.model.requests]
    assert stamps == [("ann", -3, "s")] * 2
    assert keyless.model.requests[0].tenant == ""


async def test_no_salt_reaches_another_keys_cache():
    app = App(api_key="a: one\nab: two", cache_per_key=True)
    for key in ["one", "two"]:
        for salt in ["", "b", "b:", "a:", "ab:", ":"]:
            await app.post(CHAT, {**HELLO, "cache_salt": salt}, headers=bearer(key))
    assert len({request.cache_salt for request in app.model.requests}) == 12


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "No such file"),
        (b"", "holds no key"),
        (b"# secret\n", "holds no key"),
        (b"ann: secret\nsecret:\n", "line 2 has a name and no key"),
        (b"ann: secret\nbob: secret\n", "line 2 repeats"),
        (b"ann: ${secret}\n", "line 1 names a variable"),
        (b"secret\xff", "UTF-8"),
    ],
)
async def test_a_bad_file_stops_a_start_and_shuts_a_running_server(
    key_file, logged, content, reason
):
    app = App(api_key="spare: s", api_key_file=str(key_file))
    key_file.unlink()
    if content is not None:
        key_file.write_bytes(content)

    with pytest.raises(ConfigError, match=reason) as refusal:
        App(api_key_file=str(key_file))
    assert [await tenant_of(app, key) for key in ["secret-a", "", "s"]] == [503, 503, "spare"]
    assert sum(reason in line for line in logged) == 1
    assert "secret" not in f"{refusal.value}{logged}"

    key_file.write_text(TWO_KEYS)
    assert [await tenant_of(app, key) for key in ["secret-a", ""]] == ["ann", 401]


async def test_swapping_a_secrets_link_revokes_a_key_even_in_an_open_session(key_file):
    link, newer = key_file.with_name("link"), key_file.with_name("newer")
    link.symlink_to(key_file)
    app = App(api_key_file=str(link), cache_per_key=True)
    socket = Socket(app, headers=bearer("secret-b"))
    await socket.message()
    assert (await socket.ask({"type": "chat", "tenant": "ann", **HELLO}))["type"] == "done"
    assert (app.model.requests[0].tenant, app.model.requests[0].cache_salt) == ("bob", "bob:")

    newer.write_text("cat: secret-c")
    link.unlink()
    link.symlink_to(newer)
    assert [await tenant_of(app, key) for key in ["secret-b", "secret-c"]] == [401, "cat"]
    assert (await socket.ask({"type": "chat", **HELLO}))["status"] == 401
    await socket.close()


@pytest.mark.parametrize(
    "settings",
    [
        {"api_key_file": "keys"},
        {"cors_origins": ["chat.example"]},
        {"cors_origins": [f"{PAGE}/"]},
        {"cors_origins": ["https://*.example"]},
        {"cors_origins": ["null"]},
    ],
)
def test_a_setting_that_could_never_work_is_refused(settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        IngressConfig.parse(settings)


@pytest.mark.parametrize("api_key", [None, "key"])
async def test_cors_is_off_unless_configured(api_key):
    app, headers = App(api_key=api_key), {"origin": PAGE, **bearer("key")}
    preflight = await app.call("OPTIONS", CHAT, [], headers=headers | PREFLIGHT)
    for answer in [preflight, await app.post(CHAT, HELLO, headers=headers)]:
        assert not any(name.startswith("access-control") for name in answer.headers)


async def test_a_listed_page_passes_its_preflight_and_still_needs_the_key():
    app = App(api_key="key", cors_origins=[PAGE.upper()])
    preflight = await app.call("OPTIONS", CHAT, [], headers={"origin": PAGE, **PREFLIGHT})
    assert preflight.status == 200
    assert "authorization" in preflight.headers["access-control-allow-headers"]

    refused = await app.post(CHAT, HELLO, headers={"origin": PAGE})
    assert (refused.status, refused.headers["access-control-allow-origin"]) == (401, PAGE)
    assert "x-request-id" in refused.headers["access-control-expose-headers"]
    other = await app.post(CHAT, HELLO, headers={"origin": "https://b.example", **bearer("key")})
    assert "access-control-allow-origin" not in other.headers


@pytest.mark.parametrize(
    ("origins", "is_let_in"),
    [([], False), (["https://b.example"], False), ([PAGE], True), (["*"], True)],
)
async def test_a_keyless_server_serves_only_the_foreign_pages_it_lists(origins, is_let_in):
    app = App(cors_origins=origins)
    headers = {"origin": PAGE, "host": "localhost:8000", "content-type": "text/plain"}
    answer = await app.post(CHAT, HELLO, headers=headers)
    is_accepted = (await handshake(app, headers=headers))["type"] == "websocket.accept"
    assert is_accepted == bool(app.model.requests) == is_let_in
    if not is_let_in:
        assert answer.status == 403
        assert "ingress.cors_origins" in answer.error["message"]


async def test_a_keyless_server_serves_its_own_page():
    headers = {"origin": "http://localhost:8000", "host": "localhost:8000"}
    assert (await App().post(CHAT, HELLO, headers=headers)).status == 200


def update_keys(app, **settings):
    config = IngressConfig(**settings)
    keys = auth.configured_keys(config)
    app.asgi.state.keyring.replace_configured(keys, requires_key=config.requires_key)


async def test_the_first_key_closes_a_running_server_and_its_open_sessions():
    app, turn = App(), {"type": "chat", **HELLO}
    async with session(app) as socket:
        assert (await socket.ask(turn))["type"] == "done"
        update_keys(app, api_key=TWO_KEYS)
        assert (await socket.ask(turn))["status"] == 401
    assert (await app.post(CHAT, HELLO)).status == 401
    assert (await handshake(app))["status"] == 401
    assert len(app.model.requests) == 1
    assert await tenant_of(app, "secret-a") == "ann"
    described = await app.get("/openapi.json", headers=bearer("secret-a"))
    assert described.json["security"] == [{"bearer": []}]


async def test_the_first_key_stops_a_request_whose_body_was_still_arriving():
    app = App()

    def parts():
        yield b'{"prompt":'
        update_keys(app, api_key=TWO_KEYS)
        yield b'"Hi"}'

    assert (await app.call("POST", COMPLETIONS, parts())).status == 401
    assert app.model.requests == []


async def test_once_the_last_key_is_removed_the_origin_is_checked():
    app = App(api_key=TWO_KEYS)
    update_keys(app)
    assert (await app.post(CHAT, HELLO)).status == 200
    assert (
        await app.post(CHAT, HELLO, headers={"origin": PAGE} | bearer("secret-a"))
    ).status == 403


async def test_an_empty_list_of_keys_does_not_open_a_server_that_requires_one():
    app = App(api_key=TWO_KEYS)
    app.asgi.state.keyring.replace_configured({}, requires_key=True)
    assert [await tenant_of(app, key) for key in ["secret-a", ""]] == [401, 401]
