"""`sangam chat`, through a pipe and on a real terminal."""

import json
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from oracle_requests import FOLDERS
from servers import PATIENCE_S, SANGAM, environment, wait_until
from terminals import Terminal, without_controls

STORY, REPEAT = "Tell a story about Mia the cat.", "Repeat: the red fox"
PROMPT = "\n> "
# Sets the title and the clipboard, clears the screen, overwrites the line, and is markup to rich.
HOSTILE = "a\x1b]0;title\x07\x1b]52;c;eA==\x07\x1b[2J\x9b2J\rb\x08\u202e[bold red]c[/] :smile:"
SPELLED = r"a\x1b]0;title\x07\x1b]52;c;eA==\x07\x1b[2J\x9b2J\rb\x08\u202e[bold red]c[/] :smile:"


def chat_with(server, *flags):
    return [*SANGAM, "chat", "--url", server.url, "--api-key", server.key, *map(str, flags)]


def piped(command, text=b""):
    done = subprocess.run(command, input=text, capture_output=True, env=environment(), timeout=PATIENCE_S)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def text_of(completion):
    return completion["choices"][0]["message"]["content"]


def say(terminal, text):
    terminal.type(f"{text}\r")
    return terminal.read_until(PROMPT)


class ScriptedModel(BaseHTTPRequestHandler):
    """Replies with its server's `reply`, a character to a token, and keeps the requests."""

    def do_GET(self):
        self.send(json.dumps({"data": [{"id": HOSTILE, "max_model_len": 4096, "vocab_size": 256}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":
            return self.send('{"count": 1}')
        self.server.requests.append(body["messages"])
        reply = self.server.reply
        tokens = [{"bytes": list(character.encode()), "logprob": -1.0} for character in reply]
        if body["messages"][-1]["content"] == "fail":
            events = [{"error": {"message": HOSTILE}}]
        elif body["diffusing"]:
            events = [
                self.event(f"<mask>{reply[1:]}", None, draft=[None, *tokens[1:]]),
                self.event(reply, "stop", logprobs={"content": tokens}),
            ]
        else:
            events = [*(self.event(character, None) for character in reply), self.event("", "stop")]
        self.send("".join(f"data: {data}\n\n" for data in [*map(json.dumps, events), "[DONE]"]))

    def event(self, text, finish_reason, **more):
        return {"choices": [{"delta": {"content": text}, "finish_reason": finish_reason, **more}]}

    def send(self, text):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def scripted():
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedModel) as server:
        server.url, server.key = f"http://127.0.0.1:{server.server_port}", "unused"
        server.reply, server.requests = HOSTILE, []
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


def test_a_pipe_gets_plain_replies_from_a_model_in_the_same_process(answer):
    first = text_of(answer(REPEAT, max_tokens=32))
    second = text_of(answer(REPEAT, first, "List 4 animals.", max_tokens=32))
    lines = f"\ufeff{REPEAT}\r\n\r\n".encode() + b"caf\xe9\r\nList 4 animals."
    flags = ["--model", str(FOLDERS["tiny-llada"]), "--device", "cpu", "--max-tokens", "32"]
    status, out, err = piped([*SANGAM, "chat", *flags], lines)
    assert out == f"{first}\n{second}\n"
    assert (status, err.count("sangam: error:")) == (1, 1)
    assert "Unicode" in err


def test_a_terminal_shows_the_unmasking_and_ctrl_c_stops_only_the_reply(server, answer):
    fields = {"steps": 64, "gen_length": 64}
    story = answer(STORY, **fields)
    with Terminal(chat_with(server, "--steps", 64, "--gen-length", 64)) as terminal:
        assert "Chatting with demo" in terminal.read_until(PROMPT)
        shown = without_controls(say(terminal, STORY))
        frames, _, last = shown.rpartition("░")
        assert re.search(r"\w ?░|░ ?\w", frames)
        assert text_of(story) in last
        assert f"passes: {story['usage']['forward_passes']}," in last
        assert "mask" not in shown
        terminal.type("\x04")
        assert terminal.process.wait(PATIENCE_S) == 0

    endless = ("--steps", 16384, "--schedule", "time", "--gen-length", 128, "--block-length", 128)
    with Terminal(chat_with(server, *endless)) as terminal:
        terminal.read_until(PROMPT)
        terminal.type(f"{STORY}\r")
        for _ in range(200):  # more than one frame holds
            terminal.read_until("░")
        terminal.type("typed too early\x03")
        stopped = terminal.read_until(PROMPT)
        assert "Stopped." in stopped
        assert "too early" not in stopped
        assert "^C" not in stopped
        assert "\x1b[?25h" in stopped  # the cursor is back
        wait_until(server.is_idle, "the request to be cancelled")
        terminal.type("/exit\r")
        assert terminal.process.wait(PATIENCE_S) == 0


def test_the_oldest_turns_are_forgotten_when_the_context_is_full(server):
    question = f"Repeat: {'the red fox ' * 25}\n".encode()
    status, out, err = piped(chat_with(server, "--max-tokens", 8, "--min-tokens", 8), question * 4)
    assert (status, len(out.splitlines())) == (0, 4)
    assert "The context holds 256 tokens" in err


def test_the_history_holds_what_was_answered_until_it_is_cleared(scripted):
    scripted.reply = "one\r\ntwo"
    status, out, _ = piped(chat_with(scripted, "--system", "Be brief."), b"a\nfail\nb\n/clear\nc\n")
    assert (status, out) == (1, "one\ntwo\n" * 3)
    assert [[message["content"] for message in messages] for messages in scripted.requests[2:]] == [
        ["Be brief.", "a", scripted.reply, "b"],
        ["Be brief.", "c"],
    ]


def test_a_server_cannot_steer_the_terminal(scripted):
    _, out, err = piped(chat_with(scripted), b"Hello\nfail\n")
    assert (out, err) == (f"{SPELLED}\n", f"sangam: error: {SPELLED}\n")

    with Terminal(chat_with(scripted)) as terminal:
        for output in (terminal.read_until(PROMPT), say(terminal, "Hello"), say(terminal, "fail")):
            assert SPELLED in without_controls(output)
            assert not re.search("\x1b]|\x1b\\[2J|[\x07\x08\x9b\u202e]", output)


def test_a_reply_taller_than_the_terminal_is_drawn_within_it_and_then_printed_whole(scripted):
    scripted.reply = "".join(f"line {number}\n" for number in range(50))
    with Terminal(chat_with(scripted), rows=10) as terminal:
        terminal.read_until(PROMPT)
        shown = say(terminal, "Hello")
    assert scripted.reply in without_controls(shown)
    climbs = re.findall(r"(?:\x1b\[1A\x1b\[2K)+", shown)
    assert 1 < max(climb.count("A") for climb in climbs) < 10


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--api-key", "wrong"], "API key"),
        (["--layout", "2C"], "--layout cannot go with --url"),
        (["--threshold", "2"], "--threshold"),
    ],
)
def test_a_wrong_flag_gets_one_line(server, flags, cause):
    status, out, err = piped(chat_with(server, *flags))
    assert (status, out, len(err.splitlines())) == (1, "", 1)
    assert cause in err
