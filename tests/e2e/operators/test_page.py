"""The page at `GET /`, in headless Chromium."""

import json
import re

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.e2e.operators.streams import LONG_CONTEXT, OpenStream
from tests.e2e.worker import Worker
from tests.programs import require

TOKEN = "open-sesame"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
CHAT = "**/v1/chat/completions"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def worker(long_model):
    environment = LONG_CONTEXT | {"AUTH_TOKEN": TOKEN, "CAPACITY": 1, "SERVED_MODEL_NAME": MARKUP}
    with Worker(long_model, environment) as worker:
        yield worker


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require("chromium"))


@pytest.fixture
def page(browser):
    faults = []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        yield page
    assert faults == []


def sign_in(page, url):
    page.goto(url)
    page.get_by_label("Token", exact=True).fill(TOKEN)
    expect(page.get_by_role("status")).to_have_text("ready")


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def answer_with(page, *chunks, end="data: [DONE]\n\n"):
    """Put words in the model's mouth, which random weights would never say."""
    body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + end
    page.route(CHAT, lambda route: route.fulfill(body=body, content_type="text/event-stream"))


def says(text):
    return {"choices": [{"delta": {"content": text}}]}


def test_chatting_without_the_token_says_what_is_missing(page, worker):
    page.goto(worker.url)
    send(page, "Hello")
    expect(page.locator(".error")).to_contain_text("AUTH_TOKEN")


def test_it_shows_the_model_and_its_live_load(page, worker):
    sign_in(page, worker.url)

    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    expect(page.locator("#devices")).to_contain_text(re.compile("cpu|cuda"))
    expect(page.locator("#places")).to_have_text("0 of 1")
    with OpenStream(worker.url, headers={"Authorization": f"Bearer {TOKEN}"}):
        expect(page.locator("#places")).to_have_text("1 of 1")
        expect(page.locator("#speed")).to_have_text(re.compile("^[1-9]"))

        send(page, "Any room?")
        expect(page.locator(".error")).to_contain_text("insufficient capacity")
        expect(page.get_by_label("Message")).to_have_value("Any room?")


def test_it_chats_from_behind_a_prefix_and_fetches_nothing_else(page, worker):
    prefix, asked = f"{worker.url}/apps/runner_1/app", set()

    def proxy(route):
        asked.add(route.request.url)
        if route.request.url.startswith(prefix):
            route.fulfill(response=route.fetch(url=route.request.url.replace(prefix, worker.url)))
        else:
            route.abort()

    worker.wait_in_flight(0)
    page.route("**", proxy)
    sign_in(page, prefix)
    send(page, "Hello")

    expect(page.locator(".note")).to_contain_text(re.compile(r"^[1-9][\d,]* tokens"))
    assert asked == {prefix, f"{prefix}/status", f"{prefix}/v1/chat/completions"}
    page.unroute_all(behavior="ignoreErrors")


def test_text_stays_text_and_the_next_turn_carries_it(page, worker):
    sign_in(page, worker.url)
    answer_with(page, says(MARKUP[:9]), says(MARKUP[9:]))
    send(page, MARKUP)
    expect(page.locator(".note")).to_be_visible()

    expect(page.locator(".user, .assistant")).to_have_text([MARKUP, MARKUP])
    assert page.locator("img, h1 *, #messages p *").count() == 0
    with page.expect_request(CHAT) as second:
        send(page, "Go on")
    assert [turn["content"] for turn in second.value.post_data_json["messages"]] == [MARKUP, MARKUP, "Go on"]


def test_a_reply_that_fails_or_is_cut_off_is_marked(page, worker):
    sign_in(page, worker.url)
    answer_with(page, says("Half"), end="")
    send(page, "Hello")
    expect(page.locator(".error")).to_have_text(["The reply was cut off."])

    answer_with(page, says("Half"), {"error": {"message": "out of memory"}})
    send(page, "Again")
    expect(page.locator(".error").nth(1)).to_have_text("out of memory")


def test_stop_abandons_the_request(page, worker):
    sign_in(page, worker.url)
    page.route(CHAT, lambda route: None)  # never answered
    send(page, "Hello")
    with page.expect_event("requestfailed"):
        page.get_by_role("button", name="Stop").click()
    expect(page.locator(".note")).to_have_text("Stopped.")
    expect(page.get_by_role("button", name="Send")).to_be_visible()
