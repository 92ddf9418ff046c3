"""The chat page in headless Chromium, against a real server whose tiny model recites an answer."""

import json
import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright
from serving import running, until
from tiny import byte_tokenizer, save_tiny

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")]

MARKUP = "<img src=x onerror=alert(1)><b>bold</b> &amp;"
THOUGHT = f"Let me see. {MARKUP}"
ANSWER = [
    "Well,",
    "  naïve 日本語 🙂\n\n\tindented ",
    f"<script>alert(2)</script>{MARKUP}",
    " Done.",
]
SCRIPT = ["<think>", THOUGHT, "</think>", *ANSWER]  # each is one token

# Stands in for the network: the test decides which bytes of an answer arrive, and how it ends.
FAKE_STREAM = """() => {
  const real = fetch;
  window.fetch = async (url, options) => !url.endsWith("completions") ? real(url, options)
    : new Response(new ReadableStream({ start(controller) { window.wire = controller; } }));
}"""
FEED = """async ([text, size]) => {
  while (!window.wire) await new Promise(requestAnimationFrame);
  const bytes = new TextEncoder().encode(text);
  for (let at = 0; at < bytes.length; at += size) wire.enqueue(bytes.slice(at, at + size));
  for (let frame = 0; frame < 3; frame++) await new Promise(requestAnimationFrame);
}"""
DONE = "data: [DONE]\n\n"


def save_reciter(folder, script):
    """Each token of the script gives the next, the last ends the turn, and any other starts it."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(script)
    ids = tokenizer.convert_tokens_to_ids(script)

    def recite(model):
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        embedding, head = model.get_input_embeddings().weight, model.lm_head.weight
        embedding[:, 0] = 1
        for place, token in enumerate(ids, 1):
            embedding[token, 0], embedding[token, place] = 0, 1
        for place, token in enumerate([*ids, tokenizer.eos_token_id]):
            head[token, place] = 10

    save_tiny(folder, edit=recite, tie_word_embeddings=False)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    return save_reciter(tmp_path_factory.mktemp("reciter"), SCRIPT)


@pytest.fixture(scope="module")
def served(reciter):
    with pytest.MonkeyPatch.context() as patch, running(reciter) as served:
        patch.setattr("quantkit.runtime.server.serve._PACE_SECONDS", 0)  # a pause holds none back
        yield served


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


class Tab:
    def __init__(self, page):
        self.page, self.requests, self.faults = page, [], []
        self.message = page.get_by_role("textbox", name="Message")
        self.problem = page.get_by_role("alert")
        self.turns = page.get_by_role("article")
        last = self.turns.last
        self.answer, self.thinking = last.locator(".answer"), last.locator(".thinking")
        self.note, self.error = last.locator(".note"), last.locator(".error")
        page.on("request", lambda request: self.requests.append(request))
        page.on("pageerror", lambda error: self.faults.append(error.message))
        page.on("console", self._logged)

    def _logged(self, message):
        # Chromium logs each request that fails. What the page's policy blocks reads otherwise.
        if message.type in ("error", "warning") and "Failed to load" not in message.text:
            self.faults.append(message.text)

    @property
    def sent(self):
        return [request.post_data_json for request in self.requests if request.method == "POST"]

    def button(self, name):
        return self.page.get_by_role("button", name=name)

    def send(self, text):
        self.message.fill(text)
        self.message.press("Enter")

    def wait(self):
        expect(self.button("Send")).to_be_visible()

    def ask(self, text):
        self.send(text)
        self.wait()

    def feed(self, text, size=4096):
        self.page.evaluate(FEED, [text, size])


@contextmanager
def opened(browser, url, **options):
    """Whatever a test does, the page logs no error and asks nothing of anyone else."""
    with browser.new_context(**options) as context:
        tab = Tab(context.new_page())
        tab.page.goto(url)
        yield tab
    assert not tab.faults
    assert all(request.url.startswith(url) for request in tab.requests)


@pytest.fixture
def tab(browser, served):
    with opened(browser, served.url + "/") as tab:
        yield tab


@pytest.fixture
def wired(tab):
    """A tab that has asked a question, and gets what `feed` gives it."""
    tab.page.evaluate(FAKE_STREAM)
    tab.send("Hi")
    return tab


def event(**fields):
    return f"data: {json.dumps({'choices': []} | fields, ensure_ascii=False)}\n\n"


def says(*pieces):
    return "".join(event(choices=[{"delta": {"content": piece}}]) for piece in pieces)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def test_an_answer_streams_apart_from_its_thinking(tab, served):
    expect(tab.page.get_by_role("heading", level=1)).to_have_text("tiny")
    with served.paused(after=4):
        tab.send("Hi")
        expect(tab.answer).to_have_text(ANSWER[0])
        expect(tab.note).to_have_text(re.compile(r"^~\d tokens · ~\d+\.\d tokens/s$"))
    tab.wait()
    assert tab.answer.inner_text() == "".join(ANSWER)
    assert tab.thinking.inner_text() == THOUGHT
    expect(tab.note).to_have_text(re.compile(rf"^{len(SCRIPT) + 1} tokens · \d+\.\d tokens/s$"))
    tab.page.locator("summary").press("Enter")
    expect(tab.thinking).to_be_hidden()


def test_the_rate_is_of_decoding_and_counts_tokens_as_the_server_does(wired):
    for now, text in (5000, says("a")), (7000, says("b") + event(usage={"completion_tokens": 51})):
        wired.page.evaluate("now => { performance.now = () => now; }", now)
        wired.feed(text)
    wired.feed(DONE)
    expect(wired.note).to_have_text("51 tokens · 25.0 tokens/s")


def test_nothing_becomes_markup(tab):
    tab.page.route("**/v1/models", lambda route: route.fulfill(json={"data": [{"id": MARKUP}]}))
    tab.ask("Hi")  # which the server refuses, quoting the name
    expect(tab.problem).to_contain_text(MARKUP)
    expect(tab.page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    assert tab.page.locator("img, b").count() == 0
    tab.page.unroute("**/v1/models")
    tab.ask(f"  {MARKUP}\n\n x")
    assert tab.turns.locator(".question").inner_text() == f"  {MARKUP}\n\n x"
    expect(tab.answer).to_contain_text(MARKUP)
    assert tab.page.get_by_role("log").locator("img, b, script").count() == 0


def test_history_settings_and_a_new_chat(tab):
    tab.ask("One")
    tab.button("Settings").click()
    tab.page.get_by_label("System prompt").fill("Be brief.")
    tab.page.get_by_label("Temperature").fill("-1")
    tab.ask("Two")
    expect(tab.page.get_by_label("Temperature")).to_be_focused()
    tab.page.get_by_label("Temperature").fill("0")
    tab.ask("Two")
    expect(tab.turns).to_have_count(2)
    tab.button("New chat").click()
    tab.ask("Three")
    expect(tab.turns).to_have_count(1)
    system = {"role": "system", "content": "Be brief."}
    assert [(body["messages"], body.get("temperature")) for body in tab.sent] == [
        ([user("One")], None),
        ([system, user("One"), assistant("".join(ANSWER)), user("Two")], 0),
        ([system, user("Three")], 0),
    ]


def test_enter_sends_unless_shifted_or_composing(tab):
    tab.ask(" \n")
    tab.message.fill("a")
    tab.message.press("Shift+Enter")
    tab.message.press("b")
    tab.message.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    tab.message.dispatch_event("keydown", {"key": "Enter", "keyCode": 229})
    expect(tab.turns).to_have_count(0)
    tab.message.press("Enter")
    tab.wait()
    assert [body["messages"] for body in tab.sent] == [[user("a\nb")]]


@pytest.mark.parametrize(
    ("how", "steps", "history"),
    [
        ("Stop", 4, [user("One"), assistant(ANSWER[0]), user("Two")]),
        ("Escape", 2, [user("One\n\nTwo")]),  # it has only thought so far
        ("New chat", 4, [user("Two")]),
    ],
)
def test_stopping_frees_the_request_and_the_chat_goes_on(tab, served, how, steps, history):
    before, aborted = served.metrics()["generated_tokens_total"], []
    abort = served.engine.abort_request
    with pytest.MonkeyPatch.context() as patch, served.paused(after=steps):
        patch.setattr(served.engine, "abort_request", lambda each: aborted.append(abort(each)))
        tab.send("One")
        partial, text = (tab.answer, ANSWER[0]) if steps == 4 else (tab.thinking, THOUGHT)
        expect(partial).to_have_text(text)
        tab.message.press(how) if how == "Escape" else tab.button(how).click()
        tab.wait()
        until(lambda: aborted)
    until(lambda: not served.engine.scheduler.sequences)
    assert served.metrics()["generated_tokens_total"] - before <= steps + 1
    expect(tab.message).to_be_focused()
    if how != "New chat":
        expect(partial).to_have_text(text)
        expect(tab.note).to_contain_text("Stopped")
    tab.ask("Two")
    expect(tab.answer).to_contain_text("Done.")
    assert tab.sent[-1]["messages"] == history


def test_a_full_context_cuts_an_answer_short_and_then_loses_no_typed_text(tab, served):
    empty = served.http.post("/tokenize", json={"messages": [user("")]}).json()
    tab.ask("x" * (empty["max_model_len"] - empty["count"] - 4))
    expect(tab.note).to_contain_text("Cut short")
    tab.ask("Go on")
    expect(tab.problem).to_contain_text(re.compile("maximum context length.*New chat", re.DOTALL))
    expect(tab.message).to_have_value("Go on")
    expect(tab.turns).to_have_count(1)


def test_a_model_with_no_template_is_explained(browser, reciter, tmp_path):
    folder = shutil.copytree(reciter, tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    with running(folder) as served, opened(browser, served.url + "/") as tab:
        tab.ask("Hi")
        expect(tab.problem).to_contain_text("no chat template")


def test_a_proxys_error_and_a_server_that_is_down_are_explained(tab):
    tab.page.route("**/completions", lambda route: route.fulfill(status=502, body="<h1>Bad</h1>"))
    tab.ask("Hi")
    expect(tab.problem).to_contain_text("status 502")
    tab.page.route("**/completions", lambda route: route.abort("connectionrefused"))
    tab.button("Send").click()
    expect(tab.problem).to_contain_text("cannot be reached")
    expect(tab.message).to_have_value("Hi")


def test_the_key_is_asked_for_and_kept_only_for_the_tab(browser, reciter):
    with running(reciter, key="open sesame") as served, opened(browser, served.url + "/") as tab:
        field = tab.page.get_by_label("API key")
        expect(tab.problem).to_contain_text("needs an API key")
        field.fill("wrong")
        tab.ask("Hi")
        expect(tab.problem).to_contain_text("refused this API key")
        expect(tab.message).to_have_value("Hi")
        expect(field).to_be_focused()
        field.fill("open sesame")
        field.press("Enter")
        expect(field).to_be_hidden()
        tab.page.reload()
        tab.ask("Hi")
        expect(tab.answer).to_contain_text("Done.")
        assert not [request for request in tab.requests if "sesame" in request.url]
        assert tab.page.context.storage_state() == {"cookies": [], "origins": []}
        other = tab.page.context.new_page()
        other.goto(served.url)
        expect(other.get_by_label("API key")).to_be_visible()


def test_it_works_under_a_proxys_prefix_at_a_phones_width(browser, served):
    def forward(route):
        route.fulfill(response=route.fetch(url=route.request.url.replace("/llm", "")))

    with opened(browser, served.url + "/", viewport={"width": 320, "height": 560}) as tab:
        expect(tab.page.get_by_role("heading", level=1)).to_have_text("tiny")
        tab.requests.clear()
        tab.page.route("**/llm**", forward)
        tab.page.goto(served.url + "/llm")
        tab.ask("x" * 200)
        expect(tab.answer).to_contain_text("Done.")
        assert all(request.url.startswith(served.url + "/llm") for request in tab.requests)
        tab.button("Settings").click()
        for field in tab.page.locator("textarea").all():
            field.fill("x" * 200)
        for box in tab.page.locator("html, #scroller").all():
            assert box.evaluate("box => box.scrollWidth") <= 320


def test_events_and_fences_may_be_cut_anywhere(wired):
    code = f"if a:\n\n    print('{MARKUP}')\n```\n"
    text = f"é 日本語 🙂 ```x```\n````py\n{code}````\nAnd\n```\nmore\n```"
    wired.feed((": a comment\n\n" + says(*text) + DONE).replace("\n", "\r\n"), size=1)
    wired.wait()
    assert wired.answer.locator("pre").all_text_contents() == [code, "more\n"]
    assert wired.answer.text_content() == f"é 日本語 🙂 ```x```\n{code}And\nmore\n"
    expect(wired.error).to_be_hidden()


@pytest.mark.parametrize(
    ("ending", "begun"), [("error event", True), ("close", True), ("error", False)]
)
def test_a_broken_stream_is_reported_and_loses_nothing(wired, ending, begun):
    wired.feed(says("So far") if begun else "")
    wired.message.fill("Next")
    if ending == "error event":
        wired.feed(event(error={"message": MARKUP}) + DONE)
    else:
        wired.page.evaluate(f"wire.{ending}()")
    shown = wired.error if begun else wired.problem
    expect(shown).to_contain_text(MARKUP if ending == "error event" else "connection was lost")
    expect(wired.page.locator(".answer")).to_have_text(["So far"] if begun else [])
    expect(wired.message).to_have_value("Next" if begun else "Hi\n\nNext")


def test_it_follows_the_end_only_while_the_reader_is_there(wired):
    scroller = wired.page.get_by_role("region", name="Conversation")

    def top_after_more():
        wired.feed("")  # lets a scroll be noticed
        wired.feed(says(*["line\n"] * 100))
        return scroller.evaluate("box => box.scrollTop")

    top = top_after_more()
    expect(wired.note).to_be_in_viewport()
    scroller.evaluate("box => { box.scrollTop -= 10; }")
    assert top_after_more() == top - 10
    scroller.evaluate("box => { box.scrollTop = box.scrollHeight; }")
    top_after_more()
    expect(wired.note).to_be_in_viewport()


@pytest.mark.parametrize("piece", ["a few words on a line\n", "words that never break "])
def test_a_long_answer_changes_only_a_short_last_block(wired, piece):
    wired.feed(says(*[piece] * 3000))
    wired.answer.evaluate("""answer => {
      window.changed = new Set();
      const options = { subtree: true, childList: true, characterData: true };
      new MutationObserver((all) => all.forEach(({ target, addedNodes }) => {
        for (const node of addedNodes.length ? addedNodes : [target]) {
          changed.add(node instanceof Text ? node.parentNode : node);
        }
      })).observe(answer, options);
    }""")
    wired.feed(says(piece) + DONE)
    wired.wait()
    assert wired.answer.text_content() == piece * 3001
    assert 0 < wired.page.evaluate("[...changed].map((b) => b.textContent).join('').length") < 13000
