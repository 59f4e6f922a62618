"""A headless Chromium. Playwright's blocking API would hold the event loop of later tests."""

import shutil
from contextlib import AsyncExitStack
from urllib.parse import urlsplit

import pytest
from playwright.async_api import async_playwright, expect

from tests.ingress.harness import App
from tests.page.site import Front, echo, listening

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-first-run",
    "--no-proxy-server",
]
PATIENCE_MS = 120_000


@pytest.fixture(scope="package")
async def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=FLAGS)
        yield browser
        await browser.close()


@pytest.fixture(scope="package")
async def tab(browser):
    """One for all tests, since it is dear to start. Each has a port, and so storage, of its own."""
    tab = await browser.new_page(reduced_motion="reduce")
    tab.set_default_timeout(PATIENCE_MS)
    return tab


@pytest.fixture
def expected_errors():
    """Parts of the console's errors that a test causes: Chromium logs each refused request."""
    return []


@pytest.fixture
async def servers():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
async def page(tab, servers, expected_errors):
    """Fails the test if the console has an error, or the page turns to a second host."""
    urls, errors = [], []
    listeners = {
        "request": lambda request: urls.append(request.url),
        "websocket": lambda socket: urls.append(socket.url),
        "console": lambda line: line.type in ("error", "warning") and errors.append(line.text),
        "pageerror": lambda error: errors.append(f"Uncaught {error}"),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    await tab.set_viewport_size({"width": 1280, "height": 800})
    yield tab
    await tab.goto("about:blank")
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert len({urlsplit(url).netloc for url in urls}) == 1
    assert [error for error in errors if not any(part in error for part in expected_errors)] == []


@pytest.fixture
def visit(page, servers):
    """Serve an `App`, and open its page once that has heard from it."""

    async def visit(app=None, path="/", **options):
        front = Front(app or App(echo), **options)
        await page.goto(await servers.enter_async_context(listening(front)) + path)
        await page.locator("option, dialog[open]").first.wait_for(state="attached")
        return front

    return visit
