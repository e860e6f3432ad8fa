"""The page at `GET /`, the profiler's report and other sites' pages, in headless Chromium."""

import base64
import json
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO

import numpy as np
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import Error, expect, sync_playwright

from app.bench.export import read_export
from app.bench.outputs import Outputs
from dev.ports import free_port
from tests.app.bench.test_export import VERSION_1
from tests.e2e.operators.streams import LONG_CONTEXT, OpenStream
from tests.e2e.worker import Worker
from tests.images import data_url, flag, saved
from tests.programs import require
from tests.retrieval import save_embedder

TOKEN = "сезам’s"
BEARER = {"Authorization": f"Bearer {TOKEN}".encode()}
PHONE = {"width": 390, "height": 800}
SITE = f"http://localhost:{free_port()}"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
CHAT = "**/v1/chat/completions"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def worker(long_model):
    environment = LONG_CONTEXT | {"AUTH_TOKEN": TOKEN, "CAPACITY": 1, "SERVED_MODEL_NAME": MARKUP}
    with Worker(long_model, environment | {"ALLOWED_ORIGINS": SITE}) as worker:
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


def says(text, kind="content", **choice):
    return {"choices": [{"delta": {kind: text}, **choice}]}


def answer_slowly(page):
    """Returns a function that adds a chunk to the open reply."""
    page.evaluate("""() => {
      const usual = fetch;
      window.fetch = (url, options) => !url.endsWith("completions") ? usual(url, options) : Promise.resolve(
        new Response(new ReadableStream({ start(stream) {
          window.emit = (data) => stream.enqueue(new TextEncoder().encode(`data: ${data}\\n\\n`));
          options.signal.onabort = () => stream.error();
        } })));
    }""")
    return lambda chunk: page.evaluate(
        "(data) => emit(data)", chunk if chunk == "[DONE]" else json.dumps(chunk)
    )


def lefts(locator, *words):
    """Where on the screen each word of an element's text begins."""
    script = """(node, words) => words.map((word) => {
      const range = new Range(), at = node.textContent.indexOf(word);
      range.setStart(node.firstChild, at);
      range.setEnd(node.firstChild, at + word.length);
      return range.getBoundingClientRect().left;
    })"""
    return locator.evaluate(script, list(words))


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def expect_failure(page, cure, text="Hello"):
    expect(page.locator(".error")).to_contain_text(cure)
    expect(page.get_by_label("Message")).to_have_value(text)
    expect(page.locator(".user:visible")).to_have_count(0)


def test_each_failure_says_what_to_do_here_and_gives_the_text_back(page, worker):
    page.goto(worker.url)
    send(page, "Hello")
    expect_failure(page, "needs a token")
    page.get_by_label("Token", exact=True).fill("“сезам”")
    send(page, "Hello")
    expect_failure(page, "That token is wrong")
    with page.expect_response("**/status"):
        pass
    expect(page.get_by_role("status")).to_have_text("ready")

    page.get_by_label("Token", exact=True).fill(TOKEN)
    send(page, "long" * 40_000)
    expect_failure(page, "start a new chat", "long" * 40_000)
    page.route(CHAT, lambda route: route.abort())
    send(page, "Hello")
    expect_failure(page, "cannot be reached")


def test_it_shows_the_model_and_its_live_load(page, worker):
    sign_in(page, worker.url)

    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    expect(page.locator("#devices")).to_contain_text(re.compile("cpu|cuda"))
    expect(page.locator("#places")).to_have_text("0 of 1")
    with OpenStream(worker.url, headers=BEARER):
        expect(page.locator("#places")).to_have_text("1 of 1")
        expect(page.locator("#speed")).to_have_text(re.compile("^[1-9]"))

        send(page, "Any room?")
        expect_failure(page, "no room just now", "Any room?")


def test_it_chats_from_behind_a_prefix_and_fetches_nothing_else(page, worker):
    prefix, asked = f"{worker.url}/apps/runner_1/app", set()

    def proxy(route):
        asked.add(route.request.url)
        if route.request.url.startswith(prefix):
            body = (route.request.post_data_json or {}) | {
                "max_tokens": 8,
                "min_tokens": 8,
                "regex": "[a-z]{8}",
            }
            path = route.request.url.removeprefix(prefix)
            reply = worker.http.request(route.request.method, path, json=body, headers=BEARER)
            route.fulfill(body=reply.content, headers=dict(reply.headers))
        else:
            route.abort()

    worker.wait_in_flight(0)
    page.route("**", proxy)
    sign_in(page, prefix)
    send(page, "Hello")

    expect(page.locator(".assistant")).to_have_text(re.compile("[a-z]{8}"))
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
    expect(page.locator(".error")).to_have_text(["The connection broke before the reply was complete."])

    answer_with(page, says("Half"), {"error": {"message": "out of memory"}})
    send(page, "Again")
    expect(page.locator(".error").nth(1)).to_contain_text("out of memory")


def test_stop_abandons_the_request(page, worker):
    sign_in(page, worker.url)
    page.route(CHAT, lambda route: None)  # never answered
    send(page, "Hello")
    with page.expect_event("requestfailed"):
        page.get_by_role("button", name="Stop").click()
    expect(page.locator(".note")).to_have_text("Stopped.")
    expect(page.get_by_role("button", name="Send")).to_be_visible()


def test_the_right_token_works_in_any_script(page, worker):
    worker.wait_in_flight(0)
    sign_in(page, worker.url)
    with page.expect_response(CHAT) as reply:
        send(page, "Hello")
    assert reply.value.status == 200


def test_markdown_is_drawn_at_a_phones_width_and_loads_nothing(page, worker):
    page.set_viewport_size(PHONE)
    sign_in(page, worker.url)
    code = f"  if a < b: {'wide ' * 40}</code><b>"
    links = "[a](javascript:alert(1)) ![b](http://localhost:1/b.png)"
    answer_with(page, says(f"**Yes**\n\n1. one\n\n|a|b|\n|-|-:|\n|{'w' * 99}|2|\n\n{links}\n\n```py\n{code}"))
    send(page, "Hello")

    reply = page.locator(".assistant")
    expect(reply.locator("strong, li, td.right")).to_have_text(["Yes", "one", "2"])
    assert reply.locator("pre code").text_content() == code
    expect(reply.locator("pre code")).to_have_css("font-family", re.compile("monospace"))
    assert reply.locator("img, b, [href^=javascript]").count() == 0
    assert fits(page)


def reply_to(page, text):
    answer_with(page, says(text))
    turns = page.locator(".turn").count()
    send(page, "Hello")
    expect(page.locator(".note").nth(turns)).to_contain_text("tokens")
    return page.locator(".assistant").last


def test_arithmetic_names_paths_and_bare_numbers_are_shown_as_written(page, worker):
    sign_in(page, worker.url)
    for text in (
        "5*4*3*2*1, x**2 + y**2 and f(a)*g(b)*c",
        "Define __init__ and __repr__ in src/*/tests/*.py",
        r"C:\Users\me\.ssh, \\server\share, \(x\) and &lt;",
        "1969.",
        "-",
        "[1]: Wikipedia",
    ):
        assert reply_to(page, text).inner_text() == text

    reply = reply_to(page, "*a*, _b_, (**c**), **d**/**e**, 这是**重点**内容\n\n1969. Moon\n1989. Wall")
    expect(reply.locator("em, strong")).to_have_text(["a", "b", "c", "d", "e", "重点"])
    assert reply.locator("li").evaluate_all("(items) => items.map((item) => item.value)") == [1969, 1989]
    expect(reply.locator("ol")).to_have_css("list-style-position", "inside")  # outside, its start is cut off


@pytest.mark.parametrize("is_secure", [True, False], ids=["https", "http"])
def test_a_reply_is_copied_as_the_model_wrote_it(page, worker, is_secure):
    if not is_secure:
        page.add_init_script("delete Navigator.prototype.clipboard")
    sign_in(page, worker.url)
    text = f"**Yes**, {is_secure}:\n\n1. `a`"
    reply_to(page, text)
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    page.get_by_label("Message").press("ControlOrMeta+V")
    expect(page.get_by_label("Message")).to_have_value(text)


@pytest.mark.parametrize("gap", ["\n", "\n\n"], ids=["tight", "loose"])
def test_a_right_to_left_list_keeps_every_item_beside_its_marker(page, worker, gap):
    sign_in(page, worker.url)
    items = ["Python היא שפה", "זו שורה ארוכה הרבה יותר מכל השורות האחרות", "Rust"]
    reply = reply_to(page, gap.join(f"- {item}" for item in items))
    expect(reply.locator("ul")).to_have_css("direction", "rtl")
    script = """(items) => items.map((item) => {
      const text = new Range();
      text.selectNodeContents(item.firstElementChild ?? item);
      return Math.round(item.getBoundingClientRect().right - text.getBoundingClientRect().right);
    })"""
    assert reply.locator("li").evaluate_all(script) == [0, 0, 0]


def test_the_view_follows_a_reply_while_the_window_shrinks(page, worker):
    sign_in(page, worker.url)
    emit = answer_slowly(page)
    send(page, "Count")
    emit(says(f"{'word ' * 30}\n\n" * 40 + "first"))
    expect(page.get_by_text("first")).to_be_in_viewport()
    for size, word in (({"width": 1280, "height": 450}, "second"), ({"width": 800, "height": 450}, "third")):
        page.set_viewport_size(size)
        emit(says("\n\nline" * 9 + f"\n\n{word}"))
        expect(page.get_by_text(word, exact=True)).to_be_in_viewport()


def test_enter_in_the_tokens_field_checks_it(page, worker):
    page.goto(worker.url)
    field = page.get_by_label("Token", exact=True)
    for token, verdict in (("wrong", "That token is wrong"), (TOKEN, "The token is right")):
        field.fill(token)
        field.press("Enter")
        expect(page.locator("#token-note")).to_contain_text(verdict)
    expect(page.get_by_label("Message")).to_be_focused()


def test_enter_on_send_or_stop_returns_the_focus_to_the_box(page, worker):
    sign_in(page, worker.url)
    answer_slowly(page)
    page.get_by_label("Message").fill("Hello")
    for button in ("Send", "Stop"):
        page.get_by_role("button", name=button).press("Enter")
        expect(page.get_by_role("button", name=button)).to_be_hidden()
        expect(page.get_by_label("Message")).to_be_focused()


def test_a_new_chat_can_be_undone_until_a_message_is_sent(page, worker):
    sign_in(page, worker.url)
    new_chat, undo = (page.get_by_role("button", name=name) for name in ("New chat", "Undo"))
    reply_to(page, "One")
    new_chat.dblclick()
    expect(page.locator(".turn")).to_have_count(0)
    undo.click()
    expect(page.locator(".user, .assistant")).to_have_text(["Hello", "One"])

    new_chat.click()
    reply_to(page, "Two")
    expect(undo).to_be_hidden()


def test_a_message_sent_during_a_drain_is_told_of_the_shutdown(page, long_model):
    with Worker(long_model, LONG_CONTEXT | {"DRAIN_SECONDS": 600}) as worker, OpenStream(worker.url):
        page.goto(worker.url)
        worker.process.terminate()
        expect(page.get_by_role("status")).to_have_text("draining")
        send(page, "Hello")
        expect_failure(page, "The worker is shutting down")


def test_thinking_is_folded_and_a_cut_is_said(page, worker):
    sign_in(page, worker.url)
    ended = says("", finish_reason="length")
    answer_with(
        page, says("Hmm", "reasoning_content"), says("It is"), ended | {"usage": {"completion_tokens": 9}}
    )
    send(page, "Why?")
    expect(page.locator(".error")).to_contain_text("context is full")
    expect(page.get_by_text("Hmm")).to_be_hidden()
    page.get_by_text("Thinking").click()
    expect(page.get_by_text("Hmm")).to_be_visible()

    answer_with(page, says("Hmm", "reasoning_content"), ended | {"usage": {"completion_tokens": 4096}})
    send(page, "Really?")
    expect(page.locator(".error").nth(1)).to_contain_text("before the model had an answer")
    expect(page.get_by_label("Message")).to_have_value("Really?")


def test_right_to_left_text_and_indents_are_as_typed(page, worker):
    sign_in(page, worker.url)
    answer_with(page, says("שלום Python עולם"))
    send(page, "שלום Python עולם")
    for text in (page.locator(".assistant p"), page.locator(".user")):
        first, second, third = lefts(text, "שלום", "Python", "עולם")
        assert first > second > third
    with page.expect_request(CHAT) as request:
        send(page, "\n    one\n    two\n")
    assert request.value.post_data_json["messages"][-1]["content"] == "    one\n    two"
    assert len(set(lefts(page.locator(".user").last, "one", "two"))) == 1


def test_a_double_click_scrolling_up_and_a_reload_lose_nothing(page, worker):
    sign_in(page, worker.url)
    emit, log = answer_slowly(page), page.get_by_role("log")
    page.get_by_label("Message").fill("Count")
    page.get_by_role("button", name="Send").dblclick()
    emit(says("line\n\n" * 80 + "middle"))
    expect(page.get_by_text("middle")).to_be_in_viewport()
    log.evaluate("(log) => log.scrollTop = 100")
    emit(says("\n\nend"))
    emit("[DONE]")
    expect(page.locator(".note")).to_contain_text("tokens")
    assert log.evaluate("(log) => log.scrollTop") == 100

    send(page, "More")
    emit(says("Half"))
    expect(page.get_by_text("Half")).to_be_visible()
    page.get_by_label("Message").fill("A draft")
    page.reload()
    expect(page.locator(".user")).to_have_text(["Count", "More"])
    expect(page.get_by_text("Half")).to_be_in_viewport()
    expect(page.get_by_label("Message")).to_have_value("A draft")
    page.get_by_role("button", name="New chat").click()
    page.reload()
    expect(page.locator(".turn")).to_have_count(0)


PASTE = """async (box, [url, extras]) => {
  const bytes = Uint8Array.from(atob(url.split(",")[1]), (letter) => letter.charCodeAt(0));
  const clipboardData = new DataTransfer();
  clipboardData.items.add(new File([bytes], "image.png", { type: "image/png" }));
  for (const type of extras) clipboardData.setData(type, "A cell");
  return box.dispatchEvent(new ClipboardEvent("paste", { clipboardData, cancelable: true }));
}"""


def sign_in_to_see(page, worker):
    status = worker.http.get("/status").json()
    status["engine"]["vision"] = True
    page.route("**/status", lambda route: route.fulfill(json=status))
    sign_in(page, worker.url)


def choose(page, name, media_type, file):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Image", exact=True).click()
    chooser.value.set_files({"name": name, "mimeType": media_type, "buffer": file})


def sent_content(page, text):
    with page.expect_request(CHAT) as request:
        send(page, text)
    return [message["content"] for message in request.value.post_data_json["messages"]]


def test_images_are_pasted_or_chosen_and_stay_in_the_conversation(page, worker):
    first, second = saved(flag()), saved(flag((90, 30)), "WEBP")
    sign_in_to_see(page, worker)
    box, waiting, shown = (
        page.get_by_label("Message"),
        page.locator("#attached img"),
        page.locator(".turn img"),
    )
    assert box.evaluate(PASTE, [data_url(first), ["text/plain", "text/html"]])  # It is pasted as text.
    box.evaluate(PASTE, [data_url(second), []])
    box.evaluate(PASTE, [data_url(first), ["text/html"]])
    choose(page, "notes.png", "image/png", b"not an image")
    expect(page.get_by_text("notes.png is not an image")).to_be_visible()
    page.get_by_label("Remove image 1").click()
    choose(page, "flag.webp", "image/webp", second)

    page.route(CHAT, lambda route: route.abort())
    send(page, "Hello")
    expect_failure(page, "cannot be reached")
    expect(waiting).to_have_count(2)

    answer_with(page, says("Flags"))
    urls = [data_url(first), data_url(second, "image/webp")]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    assert sent_content(page, "") == [parts]
    expect(page.locator(".note")).to_contain_text("tokens")
    expect(waiting).to_have_count(0)
    page.set_viewport_size(PHONE)
    page.reload()
    expect(shown).to_have_count(2)
    assert fits(page)
    assert sent_content(page, "And?") == [parts, "Flags", "And?"]


def test_a_large_photograph_is_sent_smaller_and_upright_and_a_reload_keeps_the_text(page, worker):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (3000, 3100), dtype=np.uint8))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    sign_in_to_see(page, worker)
    answer_with(page, says("Snow"))
    for _ in range(2):
        choose(page, "photo.jpg", "image/jpeg", saved(noise, "JPEG", exif=exif))
    ((image, _, text),) = sent_content(page, "What is it?")
    assert Image.open(BytesIO(base64.b64decode(image["image_url"]["url"].partition(",")[2]))).size == (
        2478,
        2560,
    )
    assert text == {"type": "text", "text": "What is it?"}
    expect(page.locator(".note")).to_contain_text("tokens")
    page.reload()
    expect(page.locator(".assistant")).to_have_text("Snow")
    expect(page.locator(".note")).to_contain_text("too large to keep")


def test_a_model_that_cannot_see_says_so_when_an_image_is_pasted(page, worker):
    sign_in(page, worker.url)
    page.get_by_label("Message").evaluate(PASTE, [data_url(saved(flag())), []])
    expect(page.get_by_text("reads only text")).to_be_visible()
    expect(page.locator("#attach:visible, #attached img")).to_have_count(0)


def test_a_worker_that_has_died_or_failed_shows_why_and_no_old_figures(page, worker):
    failed = worker.http.get("/status").json() | {"status": "ERROR", "ready": False, "failure": "it broke"}
    sign_in(page, worker.url)
    for answer, reason in (
        (lambda route: route.abort(), "does not answer"),
        (lambda route: route.fulfill(json=failed), "it broke"),
    ):
        expect(page.locator("#speed")).to_have_text(re.compile(r"\d"))
        page.route("**/status", answer)
        expect(page.get_by_role("alert")).to_contain_text(reason)
        expect(page.locator("#speed, #places, #devices, #details")).to_have_text(["–", "–", "", ""])
        page.unroute("**/status")


def test_only_a_page_of_an_allowed_origin_can_stream_and_read_a_refusal(page, worker):
    script = """async ([url, token]) => {
      const body = JSON.stringify({ prompt: "a", max_tokens: 100000, ignore_eos: true, stream: true });
      const headers = { "Content-Type": "application/json", Authorization: token };
      const ask = () => fetch(url, { method: "POST", body, headers });
      const reader = (await ask()).body.getReader();
      const first = new TextDecoder().decode((await reader.read()).value);
      const refusal = await ask();
      await reader.cancel();
      return [first.slice(0, 5), refusal.status, Number(refusal.headers.get("Retry-After")) >= 1];
    }"""
    given = [f"{worker.url}/v1/completions", BEARER["Authorization"].decode("latin-1")]
    worker.wait_in_flight(0)
    with ThreadingHTTPServer(("127.0.0.1", int(SITE.rpartition(":")[2])), BaseHTTPRequestHandler) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        page.goto(SITE)
        assert page.evaluate(script, given) == ["data:", 503, True]
        page.goto(SITE.replace("localhost", "127.0.0.1"))
        with pytest.raises(Error, match="Failed to fetch"):
            page.evaluate(script, given)
        site.shutdown()


def test_the_report_shows_every_figure_at_a_phones_width(page, tmp_path):
    Outputs(html=tmp_path / "report.html").deliver([read_export(VERSION_1)])
    page.set_viewport_size(PHONE)
    page.goto((tmp_path / "report.html").as_uri())
    assert fits(page)
    assert (
        page.locator("td").evaluate_all(
            "(all) => Math.max(...all.map((td) => td.getBoundingClientRect().right))"
        )
        < 390
    )
    # A plot is 3.8 inches wide at 200 dots an inch, so its 10-point text is over 12 pixels here.
    assert page.locator("img").first.evaluate("(image) => image.naturalWidth") == 760


def test_an_embedding_models_page_gives_a_command_that_works_in_place_of_the_chat(page, tmp_path):
    require("curl")
    with Worker(save_embedder(tmp_path), {"AUTH_TOKEN": "key"}) as worker:
        page.goto(worker.url)
        expect(page.get_by_role("heading", name="An embedding model")).to_be_visible()
        expect(page.get_by_label("Message")).to_be_hidden()
        expect(page.get_by_text("KV cache")).to_be_hidden()
        command = f"AUTH_TOKEN=key; {page.locator('#example').inner_text()} --noproxy 127.0.0.1"
        reply = json.loads(subprocess.check_output(["sh", "-c", command]))
    assert len(reply["data"][0]["embedding"]) == 64
