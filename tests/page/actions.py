"""What a user does on the page. Controls are found by the names that a screen reader gives."""

from playwright.async_api import expect


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def go_to(page, view):
    await page.get_by_role("link", name=view).click()


async def say(page, text):
    await page.get_by_label("Message").fill(text)
    await page.get_by_label("Message").press("Enter")


async def ask(page, text):
    """Send a message, and return its turn once the reply has ended."""
    turn = page.locator(".turn").nth(await page.locator(".turn").count())
    await say(page, text)
    await expect(turn.locator(".reply")).to_have_attribute("aria-busy", "false")
    return turn


async def write_prompts(page, prompts):
    await go_to(page, "Side by side")
    await expect(button(page, "Add prompt")).to_be_visible()
    for number, prompt in enumerate(prompts, 1):
        if await page.locator(".prompt").count() < number:
            await button(page, "Add prompt").press("Enter")
        await page.get_by_label(f"Prompt {number}", exact=True).fill(prompt)
