"""Every family against transformers, with the cache and without."""

import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxkv
from jaxkv import models
from jaxkv.nnx import Rope
from tests.marks import slow, slow_but
from tests.models.checkpoints import (
    FIXTURES,
    MULTIMODAL_MODELS,
    TEXT_MODELS,
    assert_close,
    expected,
    fixture_model,
)

CONFIGS = [json.loads(line) for line in (FIXTURES / "configs.jsonl").read_text().splitlines()]
CHUNK = 5  # Neither the block size nor the window, so that chunks straddle both.


class Rows:
    """Feeds a fixture's two rows of tokens, and compares every position's logits."""

    def __init__(self, name):
        self.model, (self.tokens, self.logits) = fixture_model(name), expected(name)
        self.done = np.zeros(2, int)

    def prefill(self, cache, seqs, *steps):
        """Each step is packed, and is given as the two rows' counts."""
        for counts in steps:
            spans = [np.s_[row, at : at + counts[row]] for row, at in enumerate(self.done)]
            packed = np.full(2 * CHUNK - 1, -7, np.int32)
            packed[: sum(counts)] = np.concatenate([self.tokens[span] for span in spans])
            cache, logits = self.run(cache, seqs, packed, counts, CHUNK)
            for row, span in enumerate(spans):
                assert_close(logits[row, CHUNK - counts[row] :], self.logits[span])
            self.done += counts
        return cache

    def decode(self, cache, seqs, steps):
        for _ in range(steps):
            cache, logits = self.run(cache, seqs, self.tokens[[0, 1], self.done, None])
            assert_close(logits[:, 0], self.logits[[0, 1], self.done])
            self.done += 1
        return cache

    def run(self, cache, seqs, tokens, counts=(1, 1), num_logits=1):
        cache, step = jaxkv.allocate(cache, seqs, tokens, np.int32(counts), num_logits=num_logits)
        cache, logits = self.model(cache, step)
        return jaxkv.commit(cache, step), np.asarray(logits)


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_forward_matches_transformers(name):
    tokens, logits = expected(name)
    assert_close(fixture_model(name).forward(tokens), logits)


@pytest.mark.parametrize("name", slow_but(["qwen3_5"], TEXT_MODELS))
def test_chunks_decoding_a_fork_a_file_and_a_hit_match_transformers(name, tmp_path):
    rows = Rows(name)
    config = rows.model.cache_config(num_blocks=128, max_seqs=4, max_seq_len=24, block_size=4)
    cache, _ = jaxkv.admit(jaxkv.init(config), [0, 1], rows.tokens, [14, 14])
    cache = rows.prefill(cache, [0, 1], (5, 3), (2, 5), (5, 4), (1, 2))
    cache = rows.decode(cache, [0, 1], 4)

    # The parents go another way, which must not reach their children.
    cache, _ = jaxkv.fork(cache, [0, 1], [3, 2])
    cache, _ = rows.run(cache, [0, 1], np.int32([[7], [9]]))
    cache = rows.decode(cache, [3, 2], 2)

    jaxkv.save(tmp_path / "cache", cache)
    cache = rows.decode(jaxkv.restore(tmp_path / "cache"), [3, 2], 4)

    cache = jaxkv.release(jaxkv.release(cache, [0, 1]), [2, 3])
    cache, admitted = jaxkv.admit(cache, [1, 0], rows.tokens, [14, 14])
    assert admitted.cached.tolist() == [12, 12]
    rows.done[:] = 12
    jaxkv.check(rows.prefill(cache, [1, 0], (3, 5), (5, 1)))


@pytest.mark.parametrize("name", slow_but(["gemma3_vision"], MULTIMODAL_MODELS))
def test_a_multimodal_model_gives_its_text_model_and_says_so(name):
    with pytest.warns(UserWarning, match="text model only"):
        model = models.load(FIXTURES / name)
    tokens, logits = expected(name)
    assert_close(model.forward(tokens), logits)


@pytest.mark.parametrize(
    ("name", "windows"),
    [
        ("llama3", [None, None]),
        ("mistral", [6, 6]),
        ("qwen2", [6, None]),
        ("gemma2", [6, None]),
        ("gemma3", [6, None]),
    ],
)
def test_window_layers_reach_the_cache(name, windows):
    config = fixture_model(name).cache_config(num_blocks=8, max_seqs=1, max_seq_len=24)
    assert [getattr(spec, "window", None) for spec in config.layers] == windows


@pytest.mark.parametrize("dtype", [jnp.bfloat16, slow(jnp.float16)])
def test_half_precision_stays_close_and_gives_float32_logits(dtype):
    model = models.load(FIXTURES / "gemma3", dtype)
    tokens, logits = expected("gemma3")
    actual = model.forward(tokens)
    chex.assert_type(actual, jnp.float32)
    assert_close(actual, logits, atol=32 * float(jnp.finfo(dtype).eps))
    assert model.cache_config(num_blocks=8, max_seqs=1, max_seq_len=24).dtype == dtype


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4", "lfm2", "gpt_oss", "deepseek_v3", "gpt2"])
def test_every_part_takes_16_bit_weights_with_no_implicit_promotion(name):
    model, (tokens, _) = models.load(FIXTURES / name, jnp.bfloat16), expected(name)

    def both_ways(model):
        cache = jaxkv.init(model.cache_config(num_blocks=128, max_seqs=4, max_seq_len=24))
        return model(*jaxkv.allocate(cache, [0, 1], tokens, [24, 9]))[1], model.forward(tokens)

    chex.assert_type(list(jax.eval_shape(both_ways, model)), jnp.float32)


@pytest.mark.parametrize("pair", CONFIGS, ids=lambda pair: pair["terse"]["model_type"])
def test_old_and_terse_configs_read_as_transformers_reads_them(pair, tmp_path):
    assert read_config(tmp_path, **pair["terse"]) == read_config(tmp_path, **pair["full"])


def read_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return models.load_config(folder)


def test_what_transformers_would_only_object_to_is_read(tmp_path):
    """A JSON tool writes 30.0 as 30, and no logit depends on the padding token."""
    usual = read_config(tmp_path, model_type="gemma2", num_attention_heads=20)
    odd = {"final_logit_softcapping": 30, "pad_token_id": "none", "attention_bias": None}
    assert read_config(tmp_path, model_type="gemma2", num_attention_heads=20, **odd) == usual


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("gemma2", {"query_pre_attn_scalar": 256.0}),
        ("qwen2", {"sliding_window": -1}),
        ("llama", {"sliding_window_pattern": None, "n_layer": None, "use_return_dict": True}),
        ("deepseek_v3", {"mlp_bias": True}),
        ("lfm2", {"attention_bias": True}),
    ],
)
def test_a_field_that_changes_nothing_in_transformers_changes_nothing(model_type, fields, tmp_path):
    usual = read_config(tmp_path, model_type=model_type)
    assert read_config(tmp_path, model_type=model_type, **fields) == usual


def test_all_layers_of_a_qwen3_with_experts_slide_or_none(tmp_path):
    fields = {"num_hidden_layers": 2, "use_sliding_window": True, "sliding_window": 5}
    types = ["full_attention", "sliding_attention"]
    config = read_config(tmp_path, model_type="qwen3_moe", layer_types=types, **fields)
    assert [spec.window for spec in config.layers] == [5, 5]


@pytest.mark.parametrize(("model_type", "original"), [("llama", 32), ("gemma3_text", 16)])
def test_a_context_at_the_top_overrides_yarns_unless_that_is_nested(model_type, original, tmp_path):
    name = "original_max_position_embeddings"
    yarn = {"rope_type": "yarn", "factor": 4, "beta_fast": 1, name: 16}
    config = read_config(tmp_path, model_type=model_type, rope_scaling=yarn, **{name: 32})
    assert config.rope.ramp == (original, original)


def test_an_old_spelling_scales_gemma3s_rope(tmp_path):
    scaling = {"type": "linear", "factor": 8}
    assert read_config(tmp_path, model_type="gemma3_text", rope_scaling=scaling).rope.factor == 8


@pytest.mark.parametrize("field", ["rope_scaling", "rope_parameters"])
def test_olmo3_scales_the_rope_of_its_full_layers_alone(field, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 8}
    config = read_config(tmp_path, model_type="olmo3", rope_theta=99, **{field: yarn})
    assert (config.rope.theta, config.rope.factor, config.window_rope) == (99, 8, Rope(99))


def test_longrope_serves_the_lengths_that_it_was_loaded_for(tmp_path):
    short, long = fixture_model("phi3"), models.load(FIXTURES / "phi3", max_seq_len=25)
    stored = load_file(FIXTURES / "phi3/long.safetensors")
    assert_close(long.forward(stored["tokens"]), stored["logits"])
    assert (short.config.max_positions, long.config.max_positions) == (24, 64)
    assert short._jaxkv_architecture() != long._jaxkv_architecture()
    cache = jaxkv.init(long.cache_config(8, 1, 30))
    for use in (
        lambda: short.forward(stored["tokens"]),
        lambda: short.cache_config(8, 1, 30),
        lambda: short(*jaxkv.allocate(cache, [0], [[1]], [1])),
    ):
        with pytest.raises(ValueError, match=r"at most 24, got 30, .* with max_seq_len=30"):
            use()
    models.save(long, tmp_path, like=FIXTURES / "phi3")
    assert models.load_config(tmp_path, max_seq_len=64) == long.config


def test_the_cache_holds_only_what_a_model_needs():
    window, full = jaxkv.SlidingWindow(2, 8, 6), jaxkv.FullAttention(2, 16)
    gemma = fixture_model("gemma4")
    assert (len(gemma.blocks), gemma.config.layers) == (6, (window, window, full))
    assert fixture_model("deepseek_v3").config.layers == (jaxkv.LatentAttention(12, 8),) * 3
    states = [getattr(spec, "nbytes", None) for spec in fixture_model("lfm2").config.layers]
    assert states == [2 * 24 * 4] * 2 + [None, 2 * 24 * 4, None]  # Two past inputs, in float32.


def test_gemma3_scales_the_rope_of_its_full_layers_alone():
    config = models.load_config(FIXTURES / "gemma3")
    assert (config.rope, config.window_rope) == (Rope(1e6, factor=4), Rope(1e4))


def test_gemma3_follows_transformers_in_not_capping_scores_and_says_so(tmp_path):
    fields = {"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.warns(UserWarning, match="attn_logit_softcapping is not applied"):
        assert models.load_config(tmp_path).attention_soft_cap is None


def test_a_multimodal_gemma_follows_transformers_in_not_capping_logits(tmp_path):
    fields = {"model_type": "gemma3", "text_config": {"final_logit_softcapping": 30.0}}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.warns(UserWarning, match="final_logit_softcapping is not applied"):
        assert models.load_config(tmp_path).logit_soft_cap is None
