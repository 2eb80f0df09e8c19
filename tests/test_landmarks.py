"""Landmarks through the public interface."""

import json
import shutil

import openai
import pytest
import tiny
import torch
import torch.nn.functional as F
from served import serving
from tiny import train

import homespun
from homespun import ModelError, SettingsError
from homespun.cli.commands import main
from homespun.data.packing import pack
from homespun.data.samples import Example
from homespun.evaluation import passkey

LONG = torch.randint(4, tiny.VOCABULARY, (900,), generator=torch.Generator().manual_seed(0)).tolist()
SMALL = {"landmarks": 7, "max_length": 64, "steps": 3, "lr": 0.01}
TEXTS = [{"text": tiny.STORY}]


@pytest.fixture(scope="module")
def run(model_of, tmp_path_factory):
    train(model_of("llama"), TEXTS, folder := tmp_path_factory.mktemp("landmarks") / "run", **SMALL)
    return folder


def by_transformers(folder, ids, block, token):
    """Transformers' own layers, under an attention function that spells out the grouped softmax. All logits."""
    import transformers

    def attention(module, queries, keys, values, mask, scaling, **_):
        keys, values = (part.repeat_interleave(queries.shape[1] // keys.shape[1], dim=1) for part in (keys, values))
        scores, rows = queries @ keys.mT * scaling, []
        for query in range(scores.shape[2]):
            own, start = scores[:, :, query], query // (block + 1) * (block + 1)
            marks, local = list(range(block, start, block + 1)), list(range(start, min(query + 1, start + block)))
            top = own[..., marks + local].softmax(dim=-1)
            row = top[..., None, len(marks) :] @ values[:, :, local]
            for number, mark in enumerate(marks):
                inside = own[..., None, mark - block : mark].softmax(dim=-1)
                row = row + top[..., number, None, None] * inside @ values[:, :, mark - block : mark]
            rows.append(row)
        return torch.cat(rows, dim=2).transpose(1, 2), None

    transformers.AttentionInterface.register("grouped", attention)
    model = transformers.LlamaForCausalLM.from_pretrained(folder, attn_implementation="grouped")
    marked = [one for place, text in enumerate(ids, 1) for one in [text, token][: 1 + (place % block == 0)]]
    return model(torch.tensor([marked])).logits[0].detach()


@pytest.mark.parametrize("in_loss", [False, True])
def test_both_conventions_against_transformers_layers(in_loss, llama, tmp_path):
    folder, ids = shutil.copytree(llama, tmp_path / "model"), LONG[:31]
    logits = by_transformers(folder, ids, 5, 329)
    wanted = logits[[place + (place + in_loss) // 5 for place in range(len(ids))]]
    config = {"mem_id": 329, "mem_freq": 5, "train_context_length": 200, "include_landmark_in_loss": in_loss}
    tiny.edit_json(folder / "config.json", model_type="llama_with_landmark", **config)
    model = homespun.load(folder, top_blocks=8)
    torch.testing.assert_close(model.logits(ids)[:, :329], wanted[:, :329], atol=2e-4, rtol=2e-4)
    assert model.logits(ids)[:, 329].max() < -1000
    loss = F.cross_entropy(wanted[:-1], torch.tensor(ids[1:])).item()
    assert homespun.evaluate(model, [{"input_ids": ids}]).loss == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("shared", [3, 14, 19])
def test_a_shared_opening_changes_no_loss(shared, run):
    network = homespun.load(run).module
    rows = [LONG[:shared] + LONG[start : start + length] for start, length in ((100, 2), (200, 21), (300, 9))]
    examples = [Example(torch.tensor(ids).numpy(), torch.arange(len(ids)).numpy() > shared) for ids in rows]
    assert pack(examples).layout.segments[-1].prefix_stop == shared
    torch.testing.assert_close(network.loss(pack(examples)), sum(network.loss(pack([one])) for one in examples))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(
            (name, {})
            for name in ("llama", "llama-odd-sizes", "llama3", "qwen3", "falcon-7b", "falcon-40b", "gpt-j", "gpt-neox")
        ),
        ("gemma3", {"override": {"sliding_window": 64}}),
        ("llama", {"bits": 4, "precision": "int8", "layers": "disk=2"}),
        ("llama", {"method": "full", "recompute": True}),
        ("llama", {"from_scratch": True}),
    ],
    ids=str,
)
def test_training_and_then_reading_beyond_the_models_limit(name, options, model_of, out):
    result = train(model_of(name), TEXTS, out, eval=TEXTS, samples=1, **SMALL | {"steps": 12} | options)
    model = homespun.load(out, precision=options.get("precision", "fp32"))
    assert result.eval_loss < result.eval_loss_before - 0.3
    assert model.module.landmarks.model_dump() == {"block": 7, "blocks": 8, "token": tiny.VOCABULARY, "in_loss": False}
    assert homespun.evaluate(model, TEXTS, max_length=56, base=False).loss == pytest.approx(result.eval_loss, rel=0.01)
    answer = homespun.generate(model, LONG, max_tokens=10, ignore_end=True).outputs[0].token_ids
    assert model.logits(LONG + answer[:-1])[-10:].argmax(dim=1).tolist() == answer


def test_the_landmarks_row_is_trained_and_no_text_spells_it(run, llama):
    model = homespun.load(run)
    table = model.module.tables[0]
    assert (table(torch.tensor(tiny.VOCABULARY)) - table.matrix[: tiny.VOCABULARY].mean(dim=0)).abs().max() > 0.005
    assert len(model.tokenizer) == tiny.VOCABULARY
    assert json.loads((run / "homespun.json").read_bytes())["settings"]["schedule"] == "cosine-floor"


def test_resuming_and_training_further(run, llama, out, tmp_path, heard):
    heard.stop_after = 1
    train(llama, TEXTS, out, callbacks=heard, **SMALL)
    train(llama, TEXTS, out, **SMALL)
    tiny.assert_same_weights(run, out)
    for name, options in {"same": {"landmarks": 7}, "lora": {}, "full": {"method": "full"}}.items():
        train(run, TEXTS, tmp_path / name, steps=1, lr=1e-20, **options)
        tiny.assert_same_logits(tmp_path / name, run, torch.tensor(LONG[:200]))
    with pytest.raises(SettingsError, match="after every 7"):
        train(run, TEXTS, tmp_path / "other", landmarks=9)


@pytest.mark.parametrize(("length", "text"), [(4096, 4032), (255, 189), (None, 504)])
def test_the_most_whole_blocks_fit_and_documents_share_windows(length, text, llama):
    documents = [{"text": tiny.STORY[: 40 + 7 * number]} for number in range(120)]
    options = {"override": {"max_position_embeddings": 4096}, "rows": 0}
    seen = homespun.preview(llama, documents, landmarks=63, max_length=length, **options)
    plain = homespun.preview(llama, documents, max_length=4096, **options)
    assert seen.lengths["median"] == seen.lengths["max"] == text
    assert seen.tokens - seen.examples == plain.tokens - plain.examples  # each has one opening token


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("llama", {"landmarks": 63, "max_length": 63}, "hold 0 whole blocks"),
        ("llama", {"landmarks": 7, "method": "soft-prompt"}, "no effect"),
        ("llama", {"top_blocks": 2}, "not trained with --landmarks"),
        ("llama", {"landmarks": 63, "top_blocks": 3}, "2 at most"),
        ("gpt2", {"landmarks": 7}, "rotary"),
        ("phi", {"landmarks": 7}, "through Transformers"),
        ("mistral", {"landmarks": 7}, "sliding window"),
    ],
)
def test_what_cannot_work_is_refused(name, options, cause, model_of, out):
    with pytest.raises(SettingsError, match=cause):
        train(model_of(name), TEXTS, out, **options)


def test_nothing_drops_the_landmarks(run, llama, tmp_path):
    for to in "merged", "gguf":
        with pytest.raises(SettingsError, match="landmarks"):
            homespun.export(run, to, tmp_path / to)
    with pytest.raises(SettingsError, match="landmarks"):
        homespun.quantize(run, tmp_path / "quantised")
    with pytest.raises(ModelError, match="loaded by itself"):
        homespun.load(llama).with_adapter(run)
    (model := homespun.load(run)).merge()
    model.save(tmp_path / "saved")
    tiny.assert_same_logits(tmp_path / "saved", run, torch.tensor(LONG[:200]))


@pytest.mark.parametrize("retrieve", ["per-token-head", "per-head", "per-token"])
def test_batching_reuse_speculation_and_the_disk_change_no_answer(retrieve, run):
    prompts = [LONG[:700], LONG[:650] + LONG[:30], LONG[:3], LONG[300:], LONG[:700], LONG[:200] * 4]
    options = {"max_tokens": 25, "ignore_end": True, "logprobs": 0}

    def load(**more):
        return homespun.load(run, precision="int8", retrieve=retrieve, **more)

    alone = [homespun.generate(load(), prompt, speculate=False, **options).outputs for prompt in prompts]
    for model in load(), load(blocks_on_disk=True):
        for _ in range(2):
            assert [result.outputs for result in homespun.generate_all(model, prompts, **options)] == alone


def test_random_blocks_are_other_blocks(run):
    chosen, random = (homespun.load(run, retrieve=way).logits(LONG) for way in ("per-token-head", "random"))
    assert torch.equal(chosen[:30], random[:30]) and (chosen[-1] - random[-1]).abs().max() > 0.01


def test_eval_by_context_length_beside_a_base_that_cannot_read_that_far(run, llama):
    rows = [{"input_ids": LONG}]
    result = homespun.evaluate(run, rows, max_length=200, context_lengths="50,900")
    loss = F.cross_entropy(homespun.load(run).logits(LONG[:-1]), torch.tensor(LONG[1:]))
    assert result.perplexity_by_length[900] == pytest.approx(loss.exp().item(), rel=1e-4)
    assert list(result.base.perplexity_by_length) == [50]
    assert result.base.loss == pytest.approx(homespun.evaluate(llama, rows, max_length=200).loss)


def test_the_passkey_is_scored_by_length_and_depth(run, llama, capsys, monkeypatch):
    def recalls_the_second_half(model, prompts, *_):
        assert {len(prompt) for prompt in prompts} <= {590, 2038}
        halves = (model.decode(prompt[len(prompt) // 2 - 40 :]) for prompt in prompts)
        return [half.partition("pass key is")[2][:8] for half in halves]

    main(["eval", str(run), "--passkey", "600", "--trials", "2"])
    assert "Passkey at depth" in capsys.readouterr().out
    monkeypatch.setattr(passkey, "answer_all", recalls_the_second_half)
    main(["eval", str(run), "--passkey", "600,2k", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert [result["passkey_by_depth"]["2048"][depth] for depth in ("0.0", "0.25", "0.75", "1.0")] == [0, 0, 1, 1]
    assert list(result["passkey"]) == ["600", "2048"] and 0.4 <= result["passkey"]["2048"] <= 0.6
    with pytest.raises(SettingsError, match="more than the 256"):
        homespun.evaluate(llama, passkey=600)


def test_the_server_takes_long_input(run):
    wanted = homespun.generate(run, LONG, max_tokens=5, ignore_end=True).text
    with serving(run) as address, openai.OpenAI(base_url=f"{address}/v1", api_key="none") as client:
        assert (
            client.completions.create(model="run", prompt=LONG, max_tokens=5, temperature=0).choices[0].text == wanted
        )


def test_a_full_disk_fails_only_the_answer_that_needed_it(run, monkeypatch):
    model = homespun.load(run, blocks_on_disk=True)
    wanted = homespun.generate(model, LONG, max_tokens=5).outputs

    def full(**_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("tempfile.TemporaryFile", full)
    with pytest.raises(homespun.RunError, match=r"No space left.*--scratch"):
        homespun.generate(model, LONG[::-1] * 6, max_tokens=5)
    assert homespun.generate(model, LONG, max_tokens=5).outputs == wanted
