"""KoboldAI's interface, as its clients use it."""

import json
import re
from pathlib import Path

import httpx
import pytest
import tiny

import homespun

# What KoboldAI Lite sent to this server, from connecting to a streamed answer and an abort.
LITE = json.loads((Path(__file__).parent / "kobold_lite_requests.json").read_text())
GREEDY = {"prompt": "On day 1", "temperature": 0, "max_length": 12}


@pytest.fixture
def client(server):
    with httpx.Client(base_url=server) as client:
        yield client


def generated(client, **fields):
    return client.post("/api/v1/generate", json=GREEDY | fields).json()["results"][0]


def events(response):
    """As strictly as Lite reads them."""
    assert re.fullmatch(r"(event: message\ndata: .*\n\n)+", response.text)
    return [json.loads(data) for data in re.findall(r"data: (.*)", response.text)]


def test_the_requests_of_koboldai_lite(client, int8_llama):
    for request in LITE:
        body = request["body"] and request["body"] | {"sampler_seed": 3}
        response = client.request(request["method"], request["path"], json=body)
        assert response.status_code == request["status"], request["path"]
        if request["path"].endswith("/stream"):
            whole = client.post("/api/v1/generate", json=body).json()["results"][0]
            assert "".join(event["token"] for event in events(response)) == whole["text"] != ""
            assert whole["prompt_tokens"] == len(int8_llama.encode(body["memory"] + body["prompt"], raw=True))
    assert any(request["path"].endswith("/stream") for request in LITE)


def test_fields_reach_the_samplers(client, int8_llama):
    theirs = {"rep_pen": 1.4, "rep_pen_range": 9, "rep_pen_slope": 0.7, "tfs": 0.9, "sampler_seed": 7, "max_length": 30}
    ours = {"repetition_penalty": 1.4, "repetition_range": 9, "repetition_slope": 0.7, "tail_free": 0.9, "seed": 7}
    both = {"temperature": 1.2, "top_k": 50, "top_p": 0.95, "top_a": 0.1, "typical": 0.95, "min_p": 0.01, "n": 3}
    both |= {"sampler_order": [5, 4, 3, 2, 1, 0, 6], "logit_bias": {"9": 2}, "presence_penalty": 0.3}
    results = client.post("/api/latest/generate", json={"prompt": "On day", "unknown": 1} | theirs | both).json()[
        "results"
    ]
    wanted = homespun.generate(int8_llama, "On day", raw=True, max_tokens=30, **ours, **both).outputs
    assert [result["text"] for result in results] == [output.text for output in wanted]


@pytest.mark.parametrize(
    ("fields", "wanted"),
    [
        ({"stop_sequence": ["\n\nYou:"]}, "A cow. It @said\n\nYou:"),
        ({"stop_sequence": ["\n\nYou:"], "trim_stop": True}, "A cow. It @said"),
        ({"singleline": True, "frmtrmspch": True}, "A cow. It said"),
        ({"frmtrmblln": True}, "A cow. It @said\nYou: hi"),
        ({"frmttriminc": True}, "A cow."),
    ],
)
def test_stops_and_formatting(fields, wanted, client):
    fields |= {"grammar": r'root ::= "A cow. It @said\n\nYou: hi"', "max_length": 50}
    assert generated(client, **fields)["text"] == wanted
    if "stop_sequence" in fields:
        stream = events(client.post("/api/extra/generate/stream", json=GREEDY | fields))
        assert "".join(event["token"] for event in stream) == wanted
        assert [event["finish_reason"] for event in stream] == ["null"] * (len(stream) - 1) + ["length"]


def test_the_end_token_can_be_banned(client):
    eager = {"logit_bias": {str(tiny.EOS): 100}}
    assert generated(client, **eager)["finish_reason"] == "stop"
    assert generated(client, use_default_badwordsids=True, **eager)["completion_tokens"] == 12


@pytest.mark.parametrize(("soft_prompt", "room"), [("", 188), ("soft.zip", 118)])
def test_the_oldest_text_is_cut_and_memory_and_soft_prompt_stay(soft_prompt, room, client, llama, adapters):
    model = homespun.load(llama, precision="int8").with_adapter(adapters / soft_prompt if soft_prompt else None)
    memory = model.encode("A farm.\n", raw=True)
    ids = memory + model.tokenizer.encode(tiny.STORY)[len(memory) - room :]
    result = generated(client, prompt=tiny.STORY, memory="A farm.\n", max_context_length=200, soft_prompt=soft_prompt)
    assert (result["prompt_tokens"], result["text"]) == (room, homespun.generate(model, ids, max_tokens=12).text)
    refusal = client.post("/api/v1/generate", json={"memory": tiny.STORY})
    assert refusal.json()["detail"]["type"] == "token_overflow"


def test_soft_prompts(client):
    path, plain = "/api/v1/config/soft_prompt", generated(client)
    assert client.get(f"{path}s_list").json() == {"values": [{"value": "soft"}, {"value": "soft.zip"}]}
    for name in ("lora", "../soft.zip", "other.zip"):
        refusal = client.put(path, json={"value": name})
        assert refusal.status_code == 422 and refusal.json()["detail"]["value"]
    assert client.put(path, json={"value": "soft.zip"}).json() == {} and client.get(path).json() == {
        "value": "soft.zip"
    }
    chosen = generated(client)
    client.put(path, json={"value": ""})
    assert chosen == generated(client, soft_prompt="soft.zip") != plain == generated(client)


def test_small_endpoints_and_errors(client, int8_llama):
    ids = int8_llama.encode("The cow", raw=True)
    assert client.post("/api/extra/tokencount", json={"prompt": "The cow"}).json() == {"value": len(ids), "ids": ids}
    assert client.get("/api/extra/true_max_context_length").json() == {"value": 256}
    generated(client, bypass_eos=True)
    assert client.get("/api/extra/perf").json().items() >= {"last_token_count": 12, "stop_reason": 0, "idle": 1}.items()
    assert "rep_pen_range" in client.post("/api/v1/generate", json={"rep_pen_range": -1}).json()["detail"]
    assert client.get("/api/v1/nothing").json()["detail"]["type"] == "generic.error_404"
