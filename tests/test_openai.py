"""OpenAI's own client against a real server."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
import tiny
from served import serving

import homespun
from homespun.serving.tool_calls import CallReader

HELLO = [{"role": "user", "content": "Hello"}]


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    tame: bool


class Order(pydantic.BaseModel):
    pet: Pet


TOOLS = [openai.pydantic_function_tool(Order, name="order"), {"type": "function", "function": {"name": "wait"}}]


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server}/v1", api_key="none", max_retries=0)


@pytest.fixture
def base(llama):
    return llama.name


def test_models(client, base):
    assert [model.id for model in client.models.list()] == [base, "lora", "soft", "soft.zip", "tokens"]
    assert client.models.retrieve("lora").parent == base


@pytest.mark.parametrize("name", [None, "lora", "soft.zip", "tokens"])
def test_chat_equals_the_library(name, client, base, llama, adapters):
    model = homespun.load(llama, precision="int8").with_adapter(name and adapters / name)
    options = {"n": 2, "seed": 5, "temperature": 0.8, "top_p": 0.9, "max_tokens": 20, "frequency_penalty": 0.5}
    wanted = homespun.generate(model, HELLO, top_k=40, **options)
    whole = client.chat.completions.create(model=name or base, messages=HELLO, extra_body={"top_k": 40}, **options)
    assert whole.usage.prompt_tokens == wanted.prompt_tokens
    assert whole.usage.completion_tokens == sum(len(output.token_ids) for output in wanted.outputs)
    assert [(one.message.content, one.finish_reason) for one in whole.choices] == [
        (one.text, one.finish_reason) for one in wanted.outputs
    ]


def test_a_stream_adds_up_to_the_whole(client, base):
    options = {
        "model": base,
        "messages": HELLO,
        "n": 3,
        "seed": 1,
        "max_tokens": 40,
        "logprobs": True,
        "top_logprobs": 2,
        "stop": ["a", "day"],
    }
    whole = client.chat.completions.create(**options)
    chunks = list(client.chat.completions.create(stream=True, stream_options={"include_usage": True}, **options))
    assert chunks[-1].usage == whole.usage and not chunks[-1].choices
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert (
            "".join(part.delta.content for part in parts) == choice.message.content
            and "a" not in choice.message.content
        )
        assert [entry for part in parts for entry in part.logprobs.content] == choice.logprobs.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        assert parts[0].delta.role == "assistant" and len(choice.logprobs.content[0].top_logprobs) == 2


def test_logprob_bytes_spell_the_text(client, base):
    [choice] = client.chat.completions.create(
        model=base, messages=HELLO, logprobs=True, extra_body={"choices": ["안녕 cow"]}
    ).choices
    assert bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode() == "안녕 cow"


def test_completions(client, base, int8_llama):
    prompts = ["On day 1", "The cow"]
    wanted = [
        homespun.generate(int8_llama, prompt, raw=True, max_tokens=16, logprobs=1).outputs[0] for prompt in prompts
    ]
    options = {"model": base, "temperature": 0}
    result = client.completions.create(prompt=prompts, logprobs=1, **options)
    assert [choice.text for choice in result.choices] == [output.text for output in wanted]
    assert result.choices[0].logprobs.token_logprobs == pytest.approx(
        [entry.logprob for entry in wanted[0].logprobs], abs=1e-4
    )
    chunks = client.completions.create(prompt=int8_llama.encode(prompts[1], raw=True), stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == wanted[1].text
    assert (
        client.completions.create(prompt=prompts[0], echo=True, **options).choices[0].text
        == prompts[0] + wanted[0].text
    )


def test_response_formats(client, base):
    assert client.chat.completions.parse(model=base, messages=HELLO, response_format=Order).choices[0].message.parsed
    [choice] = client.chat.completions.create(
        model=base, messages=HELLO, response_format={"type": "json_object"}, max_tokens=1
    ).choices
    assert choice.message.content.startswith("{") and choice.finish_reason == "length"


@pytest.fixture
def roomy_client(tmp_path):
    """Tools take more tokens than the usual tiny model has room for."""
    with serving(tiny.write_model(tmp_path / "roomy", "llama", max_position_embeddings=2048)) as address:
        yield openai.OpenAI(base_url=f"{address}/v1", api_key="none", max_retries=0)


def test_tool_calls(roomy_client):
    chat, options = roomy_client.chat.completions, {"model": "roomy", "tools": TOOLS, "seed": 0}
    [choice] = chat.create(
        messages=HELLO, tool_choice={"type": "function", "function": {"name": "order"}}, **options
    ).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "order")
    assert Order.model_validate_json(call.function.arguments)
    required = chat.create(messages=HELLO, tool_choice="required", n=12, **options).choices
    assert {choice.message.tool_calls[0].function.name for choice in required} == {"order", "wait"}

    history = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sold out."}]
    written = "Then I wait.\n" + '<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>' * 2
    with chat.stream(messages=history, extra_body={"choices": [written]}, **options) as stream:
        message = stream.get_final_completion().choices[0].message
    assert message.content == "Then I wait.\n"
    assert [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls] == [
        ("wait", {})
    ] * 2


@pytest.mark.parametrize(
    ("opening", "text", "calls"),
    [
        ("", '{"name": "wait", "parameters": {"a": "}"}}', 1),
        ("[TOOL_CALLS] [", '[TOOL_CALLS] [{"name": "wait", "arguments": {}}, {"name": "wait", "arguments": {}}]', 2),
        ("<tool_call>\n", '<tool_call>{"name": "other", "arguments": {}}', 0),
        ("<tool_call>\n", '<tool_call>{"name": "wait", "argu', 0),
        ("<tool_call>\n", "Only a <tool", 0),
    ],
)
def test_what_is_not_a_call_stays_text(opening, text, calls):
    reader = CallReader(opening, {"wait"})
    passed = "".join(map(reader.add, text))
    rest, found = reader.finish()
    assert (passed + rest, len(found)) == ("" if calls else text, calls)


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ({"model": "../lora"}, 404, "no model '../lora'"),
        ({"messages": [{"role": "user", "content": "a b " * 300}]}, 400, "room for 256"),
        ({"messages": [{"role": "user", "content": "a b " * 900_000}]}, 400, "room for 256"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "Only text"),
        ({"messages": [{"role": "pirate", "content": "Hi"}]}, 400, "the role 'pirate'"),
        ({"messages": []}, 400, "messages"),
        ({"top_p": 2}, 400, "top_p cannot be 2"),
        ({"n": 65}, 400, "64 answers"),
        ({"max_tokens": 10**6}, 400, "65536"),
        ({"logit_bias": {"999": 1}}, 400, "no token 999"),
        ({"tool_choice": "required"}, 400, "not in tools"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": 1}}}},
            400,
            "this form",
        ),
        ({"extra_body": {"choices": ["a"], "ban": ["a"]}}, 400, "No token is left"),
    ],
)
def test_refusals(options, status, cause, client, base):
    with pytest.raises(openai.APIStatusError, match=cause) as caught:
        client.chat.completions.create(**{"model": base, "messages": HELLO} | options)
    assert caught.value.status_code == status


def test_a_request_that_fails_midway_harms_no_other(client, base):
    def ask(index):
        fields = {"choices": ["cow said"], "ban": ["said"]} if index % 3 == 0 else {"ignore_end": True}
        try:
            chunks = client.completions.create(
                model=base, prompt="On day", max_tokens=60, seed=index, stream=True, extra_body=fields
            )
            return "".join(chunk.choices[0].text for chunk in chunks)
        except openai.APIError as error:
            return error.message

    with ThreadPoolExecutor(12) as pool:
        together = list(pool.map(ask, range(12)))
    assert together == list(map(ask, range(12)))
    assert ["No token is left" in text for text in together] == [True, False, False] * 4
