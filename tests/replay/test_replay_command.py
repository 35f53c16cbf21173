"""`jaxkv replay`, end to end. Traces share their longest prompt and pool, and so one program."""

import argparse
import collections
import gzip
import json
import random
import re
import sys

import pytest
import tokenizers

import jaxkv
from jaxkv.cli import replay
from jaxkv.replay.trace import BATCH_REQUESTS
from tests.llm import tiny
from tests.models.checkpoints import FIXTURES, TEXT_MODELS

LONGEST, OPTIONS = 80, ("--block-size", "2", "--blocks", "64,10,40")
LLAMA = {
    "model_type": "llama",
    "vocab_size": 16,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "num_hidden_layers": 4,
}


@pytest.fixture
def run(capsys):
    def run(*words):
        parser = argparse.ArgumentParser()
        replay.add_parser(parser.add_subparsers())
        arguments = parser.parse_args(["replay", *map(str, words)])
        arguments.run(arguments)
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in words else output

    return run


@pytest.fixture(scope="module")
def prompts():
    """Enough for several batches, most of them going on from an earlier one."""
    draw, prompts = random.Random(0), [[1] * LONGEST]
    for _ in range(2 * BATCH_REQUESTS + 50):
        start = draw.choice(prompts[-6:])[: draw.randrange(LONGEST)]
        prompts.append((start + draw.choices(range(10), k=draw.randint(1, 30)))[:LONGEST])
    return prompts


@pytest.fixture
def trace(tmp_path, prompts):
    (tmp_path / "trace.jsonl").write_text("\n".join(json.dumps({"token_ids": p}) for p in prompts))
    return tmp_path / "trace.jsonl"


def model_folder(path, **changes):
    path.mkdir()
    (path / "config.json").write_text(json.dumps(LLAMA | changes))
    return path


def plain_lru(prompts, num_blocks, size=2):
    """Hit tokens, evictions and skipped requests, from a dictionary of prefixes."""
    idle, hits, evictions = collections.OrderedDict(), 0, 0
    fitting = [prompt for prompt in prompts if len(prompt) <= num_blocks * size]
    for prompt in fitting:
        full = [tuple(prompt[:end]) for end in range(size, len(prompt) + 1, size)]
        for prefix in full[: (len(prompt) - 1) // size]:
            hits += size * idle.pop(prefix, 0)
        while len(idle) + -(-len(prompt) // size) > num_blocks:
            idle.popitem(last=False)
            evictions += 1
        for prefix in reversed(full):
            idle[prefix] = 1
            idle.move_to_end(prefix)
    return hits, evictions, len(prompts) - len(fitting)


def test_every_pool_does_what_a_plain_lru_does(run, trace, prompts):
    report = run(trace, *OPTIONS, "--json")
    tokens = sum(map(len, prompts))
    assert (report["requests"], report["prompt_tokens"]) == (len(prompts), tokens)
    assert [pool["num_blocks"] for pool in report["pools"]] == [10, 40, 64]
    assert [pool["too_large"] > 0 for pool in report["pools"]] == [True, False, False]
    for pool in report["pools"]:
        expected = plain_lru(prompts, pool["num_blocks"])
        assert (pool["hit_tokens"], pool["evictions"], pool["too_large"]) == expected
        assert (pool["hit_rate"], pool["gib"]) == (expected[0] / tokens, None)


@pytest.mark.slow
def test_a_host_tier_hits_nearly_as_one_large_pool(run, trace, prompts, tmp_path):
    words = "--block-size", 2, "--blocks", 40, "--host-blocks", 400, "--plot", tmp_path / "hits.png"
    (pool,) = run(trace, *words, "--json")["pools"]
    alone, whole = (plain_lru(prompts, blocks)[0] for blocks in (40, 440))
    assert pool["hit_rate_without_host"] == alone / sum(map(len, prompts))
    assert 1.1 * alone < 0.99 * whole <= pool["hit_tokens"] <= whole
    assert (tmp_path / "hits.png").read_bytes().startswith(b"\x89PNG")


def test_the_table(run, trace, prompts):
    lines = run(trace, *OPTIONS).splitlines()
    hits, evictions, skipped = plain_lru(prompts, 10)
    rate = hits / sum(map(len, prompts))
    assert lines[2].split() == "Blocks Hit rate Hit tokens Evictions Too large".split()  # noqa: SIM905
    assert lines[3].split() == ["10", f"{rate:.2%}", f"{hits:,}", f"{evictions:,}", f"{skipped:,}"]
    assert "skipped" in lines[-1]


def test_text_goes_through_the_models_tokenizer(run, trace, prompts, tmp_path):
    model = model_folder(tmp_path / "model")
    vocabulary = {f"w{id}": id for id in range(10)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(model / "tokenizer.json"))
    text = "\r\n".join(" ".join(f"w{id}" for id in prompt) for prompt in prompts)
    (tmp_path / "text.gz").write_bytes(gzip.compress(text.encode("utf-8-sig")))
    reports = [run(x, *OPTIONS, "--json", "--model", model) for x in (trace, tmp_path / "text.gz")]
    assert reports[0]["pools"] == reports[1]["pools"]


def test_salts_keep_equal_prompts_apart(run, tmp_path):
    salts = [None, None, "a", "a", "b"]
    lines = [json.dumps({"token_ids": [1] * LONGEST, "cache_salt": salt}) for salt in salts]
    (tmp_path / "trace\udc80").write_text("\n".join(lines))
    report = run(tmp_path / "trace\udc80", *OPTIONS, "--json")
    assert report["pools"][-1]["hit_tokens"] == 2 * (LONGEST - 2)
    assert report["trace"].endswith("trace\ufffd")


def test_conversations_go_through_the_template_with_their_arguments(run, tmp_path):
    template = "{{ bos_token }}{{ mood }}{{ tools[0].function.name }}{{ messages[0].content }}"
    model = tiny.write_tokenizer(model_folder(tmp_path / "model"), chat_template=template)
    turns = [{"from": "human", "value": "a" * (LONGEST - len("Smerrytide"))}]
    line = json.dumps({"conversations": turns, "tools": '[{"name": "tide"}]'})
    (tmp_path / "trace").write_text(f"{line}\n" * 2)
    words = tmp_path / "trace", *OPTIONS, "--json", "--template-args", '{"mood": "merry"}'
    assert run(*words, "--model", model)["prompt_tokens"] == 2 * LONGEST
    with pytest.raises(ValueError, match=r"line 1: the prompt is text .* Pass --model"):
        run(*words)
    (tmp_path / "trace").write_text('{"prompt": ""}')
    with pytest.raises(ValueError, match="line 1: the prompt must not be empty"):
        run(*words, "--model", model)


def test_a_logged_conversation_is_replayed_whole_and_as_text(run, tmp_path):
    model = tiny.write_tokenizer(model_folder(tmp_path / "model"))
    messages = [tiny.user("<end>"), {"role": "assistant", "content": "so"}]
    (tmp_path / "trace").write_text(json.dumps({"messages": messages, "logit_bias": {"7": 1}}))
    report = run(tmp_path / "trace", *OPTIONS, "--json", "--model", model)
    assert report["prompt_tokens"] == len("Suser: <end>Eassistant: soEassistant:")


def test_sizes_and_a_plot_from_a_config_alone(run, trace, tmp_path):
    model, plot = model_folder(tmp_path / "model"), tmp_path / "plot.svg"
    report = run(trace, *OPTIONS, "--json", "--model", model, "--plot", plot)
    block_bytes = 4 * 2 * 2 * 2 * 8 * 2  # Layers, K and V, tokens, heads, features, bytes.
    assert report["block_bytes"] == block_bytes
    assert [pool["gib"] * 2**30 for pool in report["pools"]] == [
        blocks * block_bytes for blocks in (10, 40, 64)
    ]
    assert "GiB of K and V in bfloat16" in plot.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", TEXT_MODELS)
def test_a_familys_size_is_that_of_its_cache_without_the_live_states(run, tmp_path, name):
    (tmp_path / "trace").write_text((" ".join(map(str, range(LONGEST))) + "\n") * 2)
    words = tmp_path / "trace", "--block-size", 2, "--blocks", 512, "--model", FIXTURES / name
    (pool,) = run(*words, "--json")["pools"]
    assert pool["hit_tokens"] == LONGEST - 2
    layers = jaxkv.models.load_config(FIXTURES / name).layers
    state = sum(spec.nbytes for spec in layers if isinstance(spec, jaxkv.RecurrentState))
    config = jaxkv.CacheConfig(layers, 512, 1, LONGEST, 2, "bfloat16", num_checkpoints=128)
    assert pool["gib"] * 2**30 == config.pool_bytes - state
    assert (f"and {state:,} a checkpoint" in run(*words)) == bool(state)


@pytest.mark.slow
def test_a_models_windows_on_block_hashes_in_the_default_pools(run, tmp_path):
    model = model_folder(tmp_path / "model", model_type="gemma2", sliding_window=1024)
    requests = [[1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 6, 7], [1, 2, 3, 8]]
    lines = [json.dumps({"hash_ids": ids, "input_length": 512 * len(ids)}) for ids in requests]
    (tmp_path / "trace").write_text("\n".join(lines))
    report = run(tmp_path / "trace", "--json", "--model", model)
    assert report["block_bytes"] == 2 * 2 * 512 * 2 * 8 * 2  # Half of the layers.
    pools = {p["num_blocks"]: (p["hit_tokens"] // 512, p["too_large"]) for p in report["pools"]}
    assert pools == {1: (0, 3), 2: (0, 3), 4: (0, 3), 8: (0, 2), 16: (9, 0), 32: (9, 0), 64: (9, 0)}


def test_a_window_model_takes_smaller_chunks_where_the_pool_needs_that(run, tmp_path):
    awq = {"quantization_config": {"quant_method": "awq"}, "rope_scaling": {"type": "yarn"}}
    model = model_folder(tmp_path / "model", model_type="gemma2", sliding_window=1024, **awq)
    line = json.dumps({"hash_ids": list(range(7)), "input_length": 512 * 7})
    (tmp_path / "trace").write_text(f"{line}\n" * 3)
    report = run(tmp_path / "trace", "--json", "--model", model, "--blocks", "9,10,34")
    # The full layers take 7 blocks, and the windows 3 at the least, but 7 if never trimmed.
    assert [pool["too_large"] for pool in report["pools"]] == [3, 0, 0]
    assert report["pools"][1]["hit_tokens"] == 2 * 6 * 512


@pytest.mark.slow
def test_recurrent_layers_hit_where_a_checkpoint_is_kept(run, tmp_path):
    """Three questions about a document of 3 blocks, four other prompts, and the first again."""
    requests = [[1, 2, 3, 10, 11], [1, 2, 3, 20, 21], [1, 2, 3, 30, 31]]
    requests += [[n, n, n] for n in range(40, 44)] + requests[:1]
    lines = [json.dumps({"hash_ids": ids, "input_length": 512 * len(ids) - 9}) for ids in requests]
    (tmp_path / "trace").write_text("\n".join(lines))
    words = tmp_path / "trace", "--layers", "latent, recurrent*3", "--blocks", "64"
    report = run(*words, "--checkpoints", "2,1000", "--json", "--plot", tmp_path / "plot.svg")
    hits = {pool["num_checkpoints"]: pool["hit_tokens"] // 512 for pool in report["pools"]}
    assert hits == {2: 3, 1000: 3 + 4}
    assert "1,000 checkpoints" in (tmp_path / "plot.svg").read_text()
    assert run(*words, "--checkpoints", "1000").splitlines()[3].split()[:2] == ["64", "1,000"]


def test_a_chunk_is_counted_in_real_tokens_where_hashes_stand_for_them(run, tmp_path):
    line = json.dumps({"hash_ids": list(range(9)), "input_length": 512 * 9})
    (tmp_path / "trace").write_text(f"{line}\n" * 2)
    report = run(tmp_path / "trace", "--layers", "chunked:1536", "--blocks", "2,3", "--json")
    assert [(p["hit_tokens"] // 512, p["too_large"]) for p in report["pools"]] == [(0, 2), (8, 0)]


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ("mamba", "expected any of .*window:N"),
        ("window", "expected any of"),
        ("full:8", "expected any of"),
        ("full,", "expected any of"),
        ("window:1", "window must be at least 2"),
        ("full*0", "count must be at least 1"),
    ],
)
def test_bad_layers(run, layers, message, capsys):
    with pytest.raises(SystemExit):
        run("unread", "--layers", layers)
    assert re.search(f"argument --layers: .*{message}", capsys.readouterr().err)


def test_flags_that_would_be_ignored_are_refused(run):
    with pytest.raises(ValueError, match="--checkpoints needs a recurrent layer"):
        run("unread", "--checkpoints", "4")
    with pytest.raises(ValueError, match="pass one of them"):
        run("unread", "--layers", "full", "--model", "any")


def test_a_thousands_separator_is_explained(run, trace, capsys):
    with pytest.raises(SystemExit):
        run(trace, "--blocks=10,000")
    assert "not thousands" in capsys.readouterr().err


@pytest.mark.parametrize("sizes", ["", "0", "ten", "10,,20", "-5", "1,500,000", "10,050"])
def test_bad_sizes(run, trace, sizes, capsys):
    with pytest.raises(SystemExit):
        run(trace, f"--blocks={sizes}")
    assert "argument --blocks" in capsys.readouterr().err


def test_a_plot_that_cannot_be_made_is_refused_first(run, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"--plot must end in one of .*\.png"):
        run("unread", "--plot", tmp_path / "plot.txt")
    with pytest.raises(ValueError, match="folder that can be written"):
        run("unread", "--plot", tmp_path / "missing" / "plot.png")
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        run("unread", "--plot", tmp_path / "plot.png")
