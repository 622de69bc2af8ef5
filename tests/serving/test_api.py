"""The HTTP interface on a plain server, without Ray Serve."""

import contextlib
import socket
import threading

import pytest
import requests
import uvicorn

import halu
from halu.serving.http import build_api
from halu.serving.server import answer_all
from tests import servers

QUEUE = 4
QUESTION = {"question": "what is there", "output": "a red bus"}


@pytest.fixture
def server(baseline):
    guard, [port] = halu.load(baseline("perplexity")), servers.free_ports(1)

    async def answer(action, entry):
        return answer_all(guard, [action], [entry])[0]

    server = uvicorn.Server(uvicorn.Config(build_api(answer, {}, None, QUEUE), port=port, log_level="error"))
    server.guard, server.port, server.url = guard, port, f"http://127.0.0.1:{port}"
    thread = threading.Thread(target=server.run)
    thread.start()
    servers.wait_for(lambda: server.started)
    yield server
    server.should_exit = True
    thread.join()


def post(server, path, body):
    return requests.post(server.url + path, json=body, timeout=60)


def half_sent(port):
    client = socket.create_connection(("127.0.0.1", port), timeout=30)
    client.sendall(b"POST /score HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 1000\r\n\r\n{")
    return client


def test_a_non_answer_is_a_reply_with_a_status(server):
    for output, status in (("I don't know.", "refusal"), ("", "empty")):
        reply = post(server, "/score", QUESTION | {"output": output})
        assert reply.json() == {"id": "0", "risk": None, "flagged": False, "status": status, "output": output}
    server.guard.engine().model.stop_ids = frozenset(range(1000))
    reply = post(server, "/generate", {"question": "what"})
    assert (reply.status_code, reply.json()["status"], reply.json()["output"]) == (200, "empty", "")


def test_half_sent_uploads_keep_nobody_out(server):
    with contextlib.ExitStack() as clients:
        for _ in range(2 * QUEUE):
            clients.enter_context(half_sent(server.port))
        assert requests.get(f"{server.url}/health", timeout=30).ok
        assert post(server, "/score", QUESTION).json()["status"] == "scored"


@pytest.mark.parametrize("limit", ["STALL_SECONDS", "UPLOAD_SECONDS"])
def test_an_upload_that_does_not_finish_is_closed(server, monkeypatch, limit):
    monkeypatch.setattr(f"halu.serving.http.{limit}", 0.2)
    with half_sent(server.port) as client:
        assert client.makefile("rb").read().startswith(b"HTTP/1.1 408")


def test_health_fails_while_uploads_fill_the_memory_and_recovers_when_they_leave(server, monkeypatch):
    def health():
        return requests.get(f"{server.url}/health", timeout=30).status_code

    monkeypatch.setattr("halu.serving.http.MAX_BODY_BYTES", 1000)
    with contextlib.ExitStack() as clients:
        for _ in range(QUEUE + 1):
            clients.enter_context(half_sent(server.port)).sendall(bytes(799))
        servers.wait_for(lambda: health() == 503, seconds=10)
        assert post(server, "/score", QUESTION).status_code == 503
    servers.wait_for(lambda: health() == 200, seconds=10)
    assert post(server, "/score", QUESTION).ok
