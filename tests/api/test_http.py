"""Requests as clients other than Python's write them."""

import contextlib
import json
import socket
import time
from http.client import HTTPResponse

import pytest
from servers import PATIENCE_S

BODY = json.dumps({"prompt": "Hello"}, indent=0).encode()
HEAD = b"POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n" % len(BODY)
JAVA = HEAD + b"Connection: Upgrade, HTTP2-Settings\r\nHTTP2-Settings: AAEAAEAA\r\nUpgrade: h2c\r\n\r\n"


@pytest.fixture
def connection(demo):
    with socket.create_connection(("127.0.0.1", demo.port), PATIENCE_S) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield connection


def answer(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, response.read()


def test_an_offer_of_http2_is_ignored_wherever_the_packets_end(demo, connection):
    expected = demo.client.post("/tokenize", content=BODY).content
    for cut in (0, *range(JAVA.index(b"\r\nUpgrade:"), len(JAVA) + 1)):
        connection.sendall(JAVA[:cut])
        time.sleep(0.005)
        connection.sendall(JAVA[cut:] + BODY)
        assert answer(connection) == (200, expected), cut


def test_headers_without_end_are_refused(connection):
    with contextlib.suppress(ConnectionError):
        connection.sendall(HEAD + b"Cookie: " + b"x" * 2**16)
    assert answer(connection)[0] == 400


def test_the_limit_on_headers_is_for_each_request(connection):
    for _ in range(4):
        connection.sendall(HEAD + b"Cookie: " + b"x" * 2**15)
        time.sleep(0.005)
        connection.sendall(b"\r\n\r\n" + BODY)
        assert answer(connection)[0] == 200
