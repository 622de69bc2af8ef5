import base64
import contextlib
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

import halu
from halu.cli import main
from tests import servers, tiny

TOKEN = "a-secret"
QUEUE = 40


@pytest.fixture(scope="module")
def detector(caption_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    halu.export("captions", folder, caption_run[1], "fusion", "before")
    return folder


@pytest.fixture(scope="module")
def server(detector):
    [port] = servers.free_ports(1)
    command = [servers.BIN / "halu", "serve", detector, "--port", str(port), "--max-queue", str(QUEUE)]
    process = subprocess.Popen(command, env=os.environ | {"HALU_TOKEN": TOKEN})
    process.port, process.url = port, f"http://127.0.0.1:{port}"

    def is_up():
        assert process.poll() is None
        return servers.listens(port) and requests.get(f"{process.url}/health", timeout=30).ok

    try:
        servers.wait_for(is_up, pause=0.5)
        yield process
    finally:
        servers.end(process)


def post(server, path, token=TOKEN, **body):
    return requests.post(server.url + path, headers={"Authorization": f"Bearer {token}"}, timeout=120, **body)


def body(seed):
    return {"id": f"client-{seed}", "image": base64.b64encode(tiny.picture(seed)).decode()}


def test_32_clients_get_their_own_replies_and_a_bad_one_fails_alone(server, detector):
    expected = halu.load(detector).generate([tiny.picture(seed) for seed in range(96)], on_risk="mark")

    def ask(seed):
        path = "/generate?on_risk=mark" if seed % 2 else "/score"
        return post(server, path, json=body(seed) | ({"image": "bm8="} if seed % 10 == 0 else {}))

    with ThreadPoolExecutor(32) as clients:
        replies = list(clients.map(ask, range(96)))
    for seed, reply in enumerate(replies):
        if seed % 10 == 0:
            assert reply.status_code == 422 and "cannot decode the image" in reply.json()["detail"]
            continue
        assert (reply.json()["id"], reply.json()["risk"]) == (
            f"client-{seed}",
            pytest.approx(expected[seed]["risk"], abs=1e-3),
        )
        assert reply.json().get("output") == (expected[seed]["output"] if seed % 2 else None)


def test_a_full_queue_is_refused_and_the_rest_are_answered(server):
    slow = {"image": base64.b64encode(tiny.picture(0, (2000, 2000))).decode()}
    with ThreadPoolExecutor(4 * QUEUE) as clients:
        replies = list(clients.map(lambda _: post(server, "/generate?on_risk=mark", json=slow), range(4 * QUEUE)))
    assert {reply.status_code for reply in replies} == {200, 503}


def test_half_sent_uploads_take_no_place_in_the_queue(server):
    head = f"POST /score HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: 999\r\n\r\n{{"
    with contextlib.ExitStack() as clients:
        for _ in range(QUEUE + 8):
            client = clients.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=60))
            client.sendall(head.encode())
        assert [post(server, "/score", json=body(seed)).status_code for seed in range(3)] == [200] * 3


def test_paths_urls_oversized_bodies_and_wrong_tokens_are_refused(server, photos):
    for image in (str(photos.parent / "0.png"), f"{server.url}/health"):
        assert post(server, "/score", json={"image": image}).status_code == 422
    assert post(server, "/score", json=body(0) | {"prompt": "Another"}).status_code == 422
    assert post(server, "/score", data=bytes(33 << 20)).status_code == 413
    assert post(server, "/score", token="wrong", json=body(0)).status_code == 401
    assert (
        post(server, "/score", data=tiny.picture(0)).json()["risk"]
        == post(server, "/score", json=body(0)).json()["risk"]
    )


def test_it_describes_itself_and_listens_on_loopback_only(server):
    assert {"/score", "/generate", "/health", "/metrics"} == set(
        requests.get(f"{server.url}/openapi.json", timeout=30).json()["paths"]
    )
    post(server, "/score", json=body(0))
    metrics = requests.get(f"{server.url}/metrics", headers={"Authorization": f"Bearer {TOKEN}"}, timeout=30).text
    assert 'halu_request_seconds_count{action="score",status="200"}' in metrics
    assert servers.listening_hosts(server) == {"127.0.0.1"}


def test_beyond_loopback_it_needs_a_token(baseline, capsys):
    assert main(["serve", str(baseline("constant")), "--host", "0.0.0.0"]) == 1
    assert "HALU_TOKEN" in capsys.readouterr().err
