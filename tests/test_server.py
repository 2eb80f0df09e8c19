"""Who may talk to the server, what it refuses, and what happens when clients leave."""

import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import tiny
from served import serving

import homespun
from homespun import SettingsError
from homespun.generation.engine import Engine

ASK = {"prompt": "On day", "max_tokens": 2}


def test_another_address_needs_a_key_and_a_taken_port_is_named(monkeypatch):
    monkeypatch.delenv("HOMESPUN_API_KEY", raising=False)
    with pytest.raises(SettingsError, match="--api-key"):
        homespun.serve("never/loaded", host="0.0.0.0")
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SettingsError, match="Cannot listen"):
        homespun.serve("never/loaded", port=taken.getsockname()[1])


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "localhost.example"}, 403),
        ({"Host": "[broken"}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_foreign_hosts_and_origins(headers, status, server):
    response = httpx.post(f"{server}/v1/completions", json=ASK, headers=headers)
    assert response.status_code == status and "access-control-allow-origin" not in response.headers


def test_a_key_and_allowed_names(llama):
    options = {"api_key": "secret", "allow_origin": "https://page.example/", "allow_host": "box.example"}
    with serving(llama, **options) as address, httpx.Client(base_url=address) as client:
        page = {"Origin": "https://page.example", "Host": "box.example"}
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        assert client.options("/api/v1/generate", headers=page | asking).status_code == 200
        for key, status in [("", 401), ("Bearer secre", 401), ("Bearer secret", 200)]:
            response = client.post("/v1/completions", json=ASK, headers=page | {"Authorization": key})
            assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, page["Origin"])
        assert client.post("/api/extra/abort").json()["detail"]["type"] == "unauthorized"
        assert {client.get(path).status_code for path in ("/v1/models", "/api/extra/generate/check")} == {401}
        assert client.get("/api/extra/version").json()["protected"] and client.get("/").status_code == 200
        assert llama.name not in client.get("/api/v1/model").text


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 400),
        (b"[]", 400),
        (b"[" * 10**5, 400),
        (b'{"prompt": "\\ud800"}', 400),
        (b'{"prompt": []}', 400),
        (b" " * 5_000_000, 413),
    ],
    ids=range(6),
)
def test_bad_bodies(body, status, server):
    for content in (body, iter([body])):  # with a stated length, and without
        response = httpx.post(f"{server}/v1/completions", content=content)
        assert response.status_code == status and response.json()["error"]["message"]


def test_adapters_that_do_not_fit_are_left_out(llama, adapters, model_of, tmp_path):
    shutil.copytree(adapters / "lora", tmp_path / "own")
    tiny.train(tiny.write_model(tmp_path / "sibling", "llama", seed=1), tiny.PAIRS, tmp_path / "stranger", steps=1)
    (tmp_path / "broken.zip").write_text("not a zip")
    with serving(tmp_path / "own", adapters=tmp_path) as address:
        assert [model["id"] for model in httpx.get(f"{address}/v1/models").json()["data"]] == ["own", llama.name]


@pytest.fixture
def slow(llama, monkeypatch):
    """A server whose answers go on until they are withdrawn, and what tells how many are under way."""
    advance, ending = Engine._advance, threading.Event()
    monkeypatch.setattr("homespun.serving.server.generate", lambda *_, **__: None)
    monkeypatch.setattr(
        Engine,
        "_advance",
        lambda self, lanes: (
            [] if len(lanes[0].answer.token_ids) > 5 and not ending.wait(0.01) else advance(self, lanes)
        ),
    )
    with serving(llama, queue=2) as address, httpx.Client(base_url=address, timeout=60) as client:
        yield client
        ending.set()


def wait_for_queue(client, length):
    for _ in range(6000):
        if client.get("/api/extra/perf").json()["queue"] == length:
            return
        time.sleep(0.01)
    pytest.fail(f"The queue never had {length} answers.")


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(stream, slow):
    body = httpx.Request("POST", "/", json={"prompt": "a", "n": 2, "ignore_end": True, "stream": stream}).content
    with socket.create_connection((slow.base_url.host, slow.base_url.port)) as leaving:
        leaving.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        )
        wait_for_queue(slow, 2)
        assert slow.post("/v1/completions", json=ASK).status_code == 503
        assert slow.post("/api/v1/generate", json={}).json()["detail"]["type"] == "service_unavailable"
    wait_for_queue(slow, 0)
    assert slow.post("/v1/completions", json=ASK).status_code == 200


def test_check_and_abort_reach_only_their_own_answer(slow):
    asked = {
        "prompt": "a",
        "bypass_eos": True,
        "grammar": 'root ::= "x"+ "!"',
        "banned_tokens": ["!"],
        "genkey": "mine",
    }
    with slow.stream("POST", "/api/extra/generate/stream", json=asked) as response:
        lines = response.iter_lines()
        next(lines)
        for other in (None, {"genkey": "other"}):
            assert slow.post("/api/extra/generate/check", json=other).json() == {"results": [{"text": ""}]}
            assert slow.post("/api/extra/abort", json=other).json() == {"success": "false", "done": "false"}
        assert slow.post("/api/extra/generate/check", json={"genkey": "mine"}).json()["results"][0]["text"][0] == "x"
        assert slow.post("/api/extra/abort", json={"genkey": "mine"}).json() == {"success": "true", "done": "true"}
        assert '"finish_reason": "stop"' in list(lines)[-2]


def test_a_server_that_stops_tells_its_clients(llama, monkeypatch):
    monkeypatch.setattr("homespun.serving.server.generate", lambda *_, **__: None)
    monkeypatch.setattr(Engine, "_advance", lambda *_: time.sleep(0.01) or [])
    with ThreadPoolExecutor(1) as pool, serving(llama) as address, httpx.Client(base_url=address) as client:
        waiting = pool.submit(httpx.post, f"{address}/v1/completions", json=ASK, timeout=60)
        wait_for_queue(client, 1)
    assert waiting.result().status_code == 503 and "is stopping" in waiting.result().text
