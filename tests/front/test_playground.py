"""The page at `/`, in a real browser against a real server."""

import json
import math
import re

import httpx
import pytest
from browsers import CHROMIUM, chromium
from playwright.sync_api import expect
from servers import PATIENCE_S, wait_until

STORY = "Tell a story about Mia the cat."
HOSTILE = "<img src=x onerror=alert(1)><b>&amp;"


@pytest.fixture(scope="module")
def tab(server):
    """A page, and its faults: errors of scripts, breaches of the policy, and calls to other sites."""
    if CHROMIUM is None:
        pytest.skip("needs Chromium on the PATH")
    expect.set_options(timeout=1000 * PATIENCE_S)
    faults = []
    with chromium() as browser:
        page = browser.new_page(reduced_motion="reduce")  # which turns slow motion off
        page.set_default_timeout(1000 * PATIENCE_S)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(f"{server.url}/") or faults.append(sent.url))
        yield page, faults


@pytest.fixture
def locked_page(tab, server):
    page, faults = tab
    faults.clear()
    page.goto(server.url)
    yield page
    assert faults == []


@pytest.fixture
def page(locked_page, server):
    give_key(locked_page, server.key)
    expect(locked_page.locator("#model")).to_have_text("demo")
    return locked_page


def give_key(page, key):
    page.locator("#key").fill(key)
    page.keyboard.press("Enter")


def set_knobs(page, rule="", **values):
    page.locator("#rule").select_option(rule)
    for name, value in values.items():
        knob = page.locator(f"#knobs [name={name}]")
        (knob.select_option if isinstance(value, str) else knob.fill)(str(value))


def start(page, text):
    """Return the body that the page sent."""
    page.locator("#prompt").fill(text)
    with page.expect_request("**/completions") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def finished_reply(page):
    expect(page.locator("#send")).to_be_visible()
    return page.locator(".reply:visible").last


def text_of(reply):
    return reply.locator(".text").text_content()


def test_the_page_needs_no_key_and_its_policy_admits_only_itself(server):
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        response = stranger.get("/")
        assert stranger.get("/cluster").status_code == 401
    policy = dict(item.split(" ", 1) for item in response.headers["Content-Security-Policy"].split("; "))
    assert (policy["default-src"], policy["connect-src"]) == ("'none'", "'self'")
    assert all(re.fullmatch(r"'sha256-\S+'", policy[kind]) for kind in ("script-src", "style-src"))


def test_it_asks_for_the_key_until_it_is_right_and_stores_it_nowhere(locked_page, server):
    page = locked_page
    give_key(page, "wrong")
    expect(page.locator("#key-reason")).to_contain_text("wrong")
    give_key(page, server.key)
    expect(page.locator("#workers li")).to_contain_text("colocated")
    expect(page.locator("#key")).to_be_hidden()
    assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie.length") == 0


def test_a_chat_follows_the_knobs_and_colours_each_token_by_its_probability(page, answer):
    fields = {
        "steps": 48,
        "cache": "dkv",
        "refresh_interval": 4,
        "gen_length": 64,
        "temperature": 1,
        "seed": 3,
    }
    set_knobs(page, "steps", **fields)
    assert fields.items() <= start(page, STORY).items()
    reply = finished_reply(page)

    completion = answer(STORY, **fields, logprobs=True)
    [choice], usage = completion["choices"], completion["usage"]
    assert text_of(reply) == choice["message"]["content"]
    rate = usage["completion_tokens"] / usage["forward_passes"]
    shown_rate = re.search(r"([\d.]+) tokens a pass", reply.locator(".summary").text_content())[1]
    assert float(shown_rate) == pytest.approx(rate, abs=0.051)

    levels = [
        [token["token"], f"token level-{sum(math.exp(token['logprob']) >= p for p in (0.5, 0.7, 0.9))}"]
        for token in choice["logprobs"]["content"]
        if not token["token"].startswith("<|")
    ]
    shown = reply.locator(".token").evaluate_all("all => all.map((n) => [n.textContent, n.className])")
    assert shown == levels
    assert len({level for _, level in levels}) > 1

    expect(reply.locator(".pass")).to_have_text(f"pass {usage['forward_passes']}")
    reply.get_by_role("slider").fill("0")
    assert reply.locator(".bars .ahead").count() == reply.locator(".bars i").count() - 1 > 0
    assert reply.locator(".mask").count() > 0
    assert "mask" not in text_of(reply)

    set_knobs(page, "threshold", threshold=0.5, cache="dual")
    page.locator("#system").fill("Be brief.")
    sent = start(page, "Translate cat into Chinese.")
    assert not {"steps", "refresh_interval"} & sent.keys()
    assert [message["content"] for message in sent["messages"][:3]] == [
        "Be brief.",
        STORY,
        choice["message"]["content"],
    ]
    finished_reply(page)
    page.get_by_role("button", name="Clear").click()
    assert len(start(page, "Hello")["messages"]) == 2


def test_the_load_is_live_and_stop_cancels_the_request(page, server):
    set_knobs(page, "steps", steps=16384, schedule="time", block_length=128, gen_length=128)
    start(page, STORY)
    expect(page.locator(".reply .mask").first).to_be_visible()
    expect(page.locator("#queue")).to_have_text("1 running, 0 waiting")
    expect(page.locator("#workers .activity")).to_contain_text("steps/s")
    assert page.locator("#workers progress").evaluate("bar => bar.value") > 0
    page.keyboard.press("Escape")
    expect(finished_reply(page).locator(".summary")).to_have_text("Stopped")
    assert page.locator(".reply .mask").count() == 0
    wait_until(server.is_idle, "the request to be cancelled")
    expect(page.locator("#workers .load")).to_have_text("KV 0%")


def test_text_is_never_html(page):
    page.get_by_label("JSON output").check()
    page.locator("#schema").fill(json.dumps({"const": f"{HOSTILE} 猫🦉"}))
    set_knobs(page, gen_length=64)
    start(page, HOSTILE)
    assert json.loads(text_of(finished_reply(page))) == f"{HOSTILE} 猫🦉"
    expect(page.locator(".user")).to_have_text(HOSTILE)

    page.locator("#schema").fill(json.dumps({"type": "<b>"}))
    start(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("<b>")
    assert page.locator("body img, body b").count() == 0


def test_a_refusal_marks_its_knob_and_gives_the_message_back(page):
    set_knobs(page, temperature=1000)
    start(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("temperature")
    expect(page.locator("[aria-invalid=true]")).to_have_attribute("name", "temperature")
    expect(page.locator("#prompt")).to_have_value("Hello")
    assert page.locator(".user, .reply").count() == 0


def test_gaps_are_filled_and_only_they_are_coloured(page, server):
    page.get_by_text("Fill the gaps").click()
    page.get_by_label("Slow motion").check()
    parts = start(page, "Mia the [[1]] lived in the[[ 2 ]].")["infill"]
    assert parts == ["Mia the", 1, " lived in the", 2, "."]
    [choice] = server.client.post("/v1/completions", json={"infill": parts}).json()["choices"]
    reply = finished_reply(page)
    assert text_of(reply) == choice["text"]
    assert "".join(reply.locator(".token").all_text_contents()) == "".join(choice["gaps"]) != ""
