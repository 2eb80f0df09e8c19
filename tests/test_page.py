"""The web page, in a real Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from served import serving

import homespun

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not (path := os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("There is no Chromium on the path")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser):
    page, errors, addresses = browser.new_page(), [], []
    page.on("pageerror", errors.append)
    page.on("request", lambda request: addresses.append(request.url))
    yield page
    page.close()
    assert not errors and all(address.startswith("http://127.0.0.1:") for address in addresses)


def open_greedy(page, address):
    page.goto(address)
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Most tokens").fill("12")


def say(page, text, notes):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    expect(page.locator(".note", has_text="tokens in")).to_have_count(notes)
    expect(page.get_by_role("button", name="Send")).to_be_visible()


def test_base_and_tuned_chat_side_by_side(page, server, llama, adapters):
    open_greedy(page, server)
    page.get_by_label("Model").select_option("lora")
    page.get_by_label("Base beside it").check()
    say(page, "Hi", 2)
    say(page, "And the cow?", 4)
    base = homespun.load(llama, precision="int8")
    for pane, model in zip(page.locator(".pane").all(), [base, base.with_adapter(adapters / "lora")], strict=True):
        messages = []
        for question in ("Hi", "And the cow?"):
            messages.append({"role": "user", "content": question})
            messages.append({"role": "assistant", "content": homespun.generate(model, messages, max_tokens=12).text})
        assert pane.locator(".turn").all_text_contents() == [message["content"] for message in messages]


def test_a_story_goes_on(page, server, int8_llama):
    open_greedy(page, server)
    page.get_by_role("radio", name="Story").check()
    page.locator("#story").fill("On day 1")
    page.get_by_role("button", name="Continue").click()
    wanted = homespun.generate(int8_llama, "On day 1", raw=True, max_tokens=12).text
    expect(page.locator("#story")).to_have_value("On day 1" + wanted.replace("\r", "\n"))


def test_what_a_model_writes_stays_text(page, server):
    page.route(
        "**/completions", lambda route: route.continue_(post_data=route.request.post_data_json | {"choices": [MARKUP]})
    )
    page.goto(server)
    expect(page.get_by_label("Model")).not_to_be_empty()
    say(page, MARKUP, 1)
    assert page.locator(".turn").all_text_contents() == [MARKUP] * 2 and not page.locator("img, b").count()


def test_the_key_is_asked_for_and_a_refused_message_is_not_lost(page, llama):
    with serving(llama, api_key="secret") as address:
        page.goto(address)
        page.get_by_label("API key").fill("secret")
        page.keyboard.press("Enter")
        expect(page.get_by_label("Model")).to_have_value(llama.name)
        page.get_by_label("Message", exact=True).fill("a b " * 300)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("the model has room for 256")
        expect(page.get_by_label("Message", exact=True)).to_have_value("a b " * 300)
