"""`Rollout` against Tunix's own models, sampler and learners.

A layout takes many seconds to compile, so most tests share the rollout of one cluster.
"""

import collections
import dataclasses
import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

tunix = pytest.importorskip("tunix", reason="needs Tunix: pip install '.[tunix]'")

import optax  # noqa: E402
import qwix  # noqa: E402
from tunix.rl import common  # noqa: E402
from tunix.rl.rollout.vanilla_rollout import VanillaRollout  # noqa: E402

from jaxkv import SuffixDrafter  # noqa: E402
from jaxkv.engine.runner import Runner  # noqa: E402
from jaxkv.integrations.tunix import Rollout  # noqa: E402
from tests.compiling import compiles_nothing  # noqa: E402
from tests.examples.pages import run_as_a_reader  # noqa: E402
from tests.integrations.tunix_actors import (  # noqa: E402
    EOS,
    FAMILIES,
    LORA,
    PAD,
    VOCAB,
    Letters,
    make_actor,
    make_quantized_actor,
)
from tests.marks import exhaustive  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Tunix's, by the thousand.

CONFIG = tunix.RolloutConfig(
    max_tokens_to_generate=20,
    max_prompt_length=40,
    kv_cache_size=64,
    temperature=0.7,
    return_logprobs=True,
)
LONG, SHORT = "a prompt that takes over two blocks", "a pad_inside"
PROMPTS = [LONG] * 4 + [SHORT] * 4
NEVER_STOPS = {"eos_tokens": [VOCAB]}


@pytest.fixture(scope="module", autouse=True)
def usual_promotion():
    """Tunix's code needs it, also in its own threads."""
    usual = {"jax_numpy_dtype_promotion": "standard", "jax_numpy_rank_promotion": "allow"}
    strict = {name: jax.config.values[name] for name in usual}
    for name, value in usual.items():
        jax.config.update(name, value)
    yield
    for name, value in strict.items():
        jax.config.update(name, value)


def mesh_of(*rows):
    return jax.sharding.Mesh(np.array(jax.devices("cpu"))[np.array(rows)], ("fsdp", "tp"))


def make_cluster(actor, mesh, rollout_mesh=None, config=CONFIG, max_seqs=4, **options):
    training = tunix.RLTrainingConfig(
        actor_optimizer=optax.adam(3e-2), max_steps=3, eval_every_n_steps=100
    )
    cluster = tunix.ClusterConfig(
        role_to_mesh={tunix.Role.ACTOR: mesh, tunix.Role.ROLLOUT: rollout_mesh or mesh},
        rollout_engine=functools.partial(Rollout, max_seqs=max_seqs),
        rollout_config=config,
        training_config=training,
        gc_collect_after_weight_sync=False,
        **options,
    )
    return tunix.RLCluster(actor=actor, tokenizer=Letters(), cluster_config=cluster)


@pytest.fixture(scope="module")
def shared_cluster():
    """Two replicas of two shards, with four slots each. It has the programs of the manual's."""
    sizes = {"num_layers": 1, "rope_theta": 10_000, "norm_eps": 1e-6}
    cluster = make_cluster(make_actor("qwen3", LORA, **sizes), mesh_of([0, 1], [2, 3]))
    cluster.generate(PROMPTS)
    return cluster


@pytest.fixture
def cluster(shared_cluster):
    """With the actor's weights, and an empty pool."""
    shared_cluster.sync_weights(increment_global_steps=False)
    return shared_cluster


def rollout_of(actor, mesh=None, config=CONFIG, **options):
    return Rollout(
        rollout_actor=actor, tokenizer=Letters(), mesh=mesh, rollout_config=config, **options
    )


def generate(rollout, prompts=PROMPTS, **changes):
    return rollout.generate(prompts, dataclasses.replace(CONFIG, **changes))


def model_and_caches(rollout):
    model, engine = rollout._loaded
    return model, engine.call("look", lambda worker: worker.runner.device.cache)


def padded(rows):
    return np.array([np.pad(row, (0, CONFIG.max_tokens_to_generate - len(row))) for row in rows])


def on_one_device(actor):
    return jax.device_put(jax.device_get(actor))


def tunix_logprobs(actor, prompts, completions, temperature=1.0):
    arguments = *nnx.split(on_one_device(actor)), prompts, completions, PAD, EOS
    return np.asarray(common.compute_per_token_logps(*arguments, temperature=temperature))


def assert_sampled_from(actor, out, temperature=CONFIG.temperature):
    """The trainer hides a pad token that was sampled, so each row is compared up to its first."""
    completions = padded(out.tokens)
    expected = tunix_logprobs(actor, out.left_padded_prompt_tokens, completions, temperature)
    seen = np.cumprod(completions != PAD, axis=1) > 0
    assert seen.sum() > len(seen)
    np.testing.assert_allclose(padded(out.logprobs)[seen], expected[seen], atol=1e-4)


def test_an_epoch_drafts_from_the_last_across_a_sync_and_a_release():
    actor = make_actor("qwen3", num_layers=1)
    rollout = rollout_of(actor, max_seqs=4, speculate=SuffixDrafter())

    def epoch():
        with mock.patch.object(Runner, "turn", autospec=True, side_effect=Runner.turn) as turn:
            return generate(rollout, [LONG], temperature=0.0, **NEVER_STOPS), turn.call_count

    first, turns = epoch()
    for interrupt in lambda: rollout.update_params(nnx.state(actor)), rollout.release_for_training:
        interrupt()
        again, fewer = epoch()
        assert (again.tokens[0] == first.tokens[0]).all() and fewer < turns / 2


def count_distinct(prompts, completions, **columns):
    return [len(set(text)) for text in completions]


def assert_grpo_trains(cluster, learner=None):
    """Each of three steps must sample from the actor as it is then, and not as it was before."""
    config = tunix.GRPOConfig(num_generations=4, beta=0.0)
    learner = learner or tunix.GRPOLearner(cluster, config, count_distinct)
    steps, original = collections.defaultdict(list), cluster.rollout.generate

    def recorded(*arguments, **options):
        out = original(*arguments, **options)
        steps[cluster.global_steps].append((nnx.clone(cluster.actor_trainer.model), out))
        return out

    questions = np.array([LONG, "short"])
    with mock.patch.object(cluster.rollout, "generate", recorded):
        learner.train([{"prompts": questions, "question": questions}] * 3)
    assert list(steps) == [0, 1, 2]
    for step, calls in steps.items():
        assert len({text for _, out in calls for text in out.text}) > 4
        actor, out = calls[0]
        assert_sampled_from(actor, out)
        if step:
            with pytest.raises(AssertionError, match="Not equal to tolerance"):
                assert_sampled_from(steps[step - 1][0][0], out)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "rules",
    [pytest.param(LORA, id="lora"), pytest.param((), id="plain", marks=pytest.mark.exhaustive)],
)
def test_logprobs_are_those_of_tunix(family, rules):
    actor = make_actor(family, rules)
    assert bool(nnx.state(actor, nnx.LoRAParam)) == bool(rules)
    prompts, completions = np.random.default_rng(0).integers(1, VOCAB, (2, 2, 12))
    if family != "gemma2":  # Padding shifts its window in Tunix.
        prompts[0, :7] = PAD
    completions[1, 9:] = PAD
    logprobs = np.asarray(rollout_of(actor).get_per_token_logps(prompts, completions))
    expected, is_real = tunix_logprobs(actor, prompts, completions), completions != PAD
    np.testing.assert_allclose(logprobs[is_real], expected[is_real], atol=1e-4)


@pytest.mark.parametrize(
    ("family", "how"),
    [
        ("gemma", {"weight_qtype": "nf4", "tile_size": 8}),
        exhaustive("qwen3", {"weight_qtype": "int8"}),
        exhaustive("gemma4", {"weight_qtype": "int4", "weight_calibration_method": "minmax"}),
    ],
)
def test_a_quantised_actor_with_lora_gives_its_own_logprobs_after_a_sync(family, how):
    actor = make_quantized_actor(family, **how)
    rollout = rollout_of(actor)
    factors = jax.tree.map(lambda factor: 2 * factor, nnx.state(actor, nnx.LoRAParam))
    nnx.update(actor, factors)
    rollout.update_params(factors)
    prompts, completions = np.random.default_rng(0).integers(1, VOCAB, (2, 2, 12))
    logprobs = rollout.get_per_token_logps(prompts, completions)
    np.testing.assert_allclose(logprobs, tunix_logprobs(actor, prompts, completions), atol=1e-4)


@pytest.mark.parametrize("family", ["qwen3_5", exhaustive("gemma4"), exhaustive("gemma4_moe")])
def test_a_hybrid_actor_is_sampled_from_on_more_devices_than_kv_heads(family):
    actor = make_actor(family)
    assert_sampled_from(
        actor, generate(rollout_of(actor, mesh_of([0, 1, 2, 3])), [LONG, "short"] * 2)
    )


def test_the_example_in_the_manual_learns_in_a_process_of_its_own(tmp_path):
    run_as_a_reader("docs/tunix.md", tmp_path)


def test_grpo_changes_the_weights_and_they_reach_the_rollout(cluster):
    assert_grpo_trains(cluster)


def test_greedy_output_is_that_of_the_sampler_of_tunix(cluster):
    actor = cluster.actor_trainer.model
    sizes = actor.config.num_layers, actor.config.num_kv_heads, actor.config.head_dim
    vanilla = VanillaRollout(on_one_device(actor), Letters(), tunix.CacheConfig(64, *sizes))
    stop = int(generate(cluster.rollout, top_p=None, **NEVER_STOPS).tokens[0][5])
    ours, theirs = (
        generate(rollout, top_p=None, eos_tokens=[EOS, stop])
        for rollout in (cluster.rollout, vanilla)
    )
    assert ours.text == theirs.text and len(ours.tokens[0]) <= 5
    np.testing.assert_array_equal(padded(ours.tokens), padded(theirs.tokens))
    np.testing.assert_allclose(padded(ours.logprobs), padded(theirs.logprobs), atol=1e-4)
    np.testing.assert_array_equal(ours.left_padded_prompt_tokens, theirs.left_padded_prompt_tokens)
    np.testing.assert_array_equal(ours.prompt_lengths, theirs.prompt_lengths)


@pytest.mark.parametrize("cut", [{"top_k": 1}, {"top_p": 1e-6}])
def test_cuts_change_the_samples_and_not_their_logprobs(cluster, cut):
    out = generate(cluster.rollout, **cut)
    assert out.text == generate(cluster.rollout, temperature=0).text
    assert_sampled_from(cluster.actor_trainer.model, out)


def test_a_group_computes_its_prompt_once_and_again_after_a_sync(cluster):
    def computed():
        before = cluster.rollout.computed_tokens
        generate(cluster.rollout, [LONG, SHORT] * 4, **NEVER_STOPS)
        return cluster.rollout.computed_tokens - before

    # Each sample feeds the prompt's last token and all of its own but the last.
    cold = len(LONG) + len(SHORT.replace("_", "")) + 8 * CONFIG.max_tokens_to_generate
    assert computed() == cold
    assert computed() == cold - 32  # Two whole blocks, on the replica that had them.
    cluster.sync_weights(increment_global_steps=False)
    assert computed() == cold


def test_token_ids_run_as_given_and_a_later_turn_reuses_the_earlier(cluster):
    rollout, config = cluster.rollout, dataclasses.replace(CONFIG, **NEVER_STOPS)
    prompt = [*range(20)]  # It has the pad token, and no BOS.
    first = rollout.generate(None, config, prompt_token_ids=[[5]] * 4 + [prompt] * 4)
    assert first.left_padded_prompt_tokens[-1, -20:].tolist() == prompt
    assert rollout.generate(None, config, prompt_token_ids=[[5]] * 4).prompt_lengths[0] == 1
    before, history = rollout.computed_tokens, [*prompt, *first.tokens[-1], 7]
    rollout.generate(None, config, prompt_token_ids=[history] * 4)
    assert rollout.computed_tokens - before == len(history) - 32 - 1 + 4 * 20


def test_samples_differ_within_a_group_and_between_calls_and_a_seed_fixes_the_run(cluster):
    def run(seed):
        mesh, actor = cluster.r2m[tunix.Role.ROLLOUT], cluster.actor_trainer.model
        rollout = rollout_of(actor, mesh, max_seqs=4)
        calls = (generate(rollout, seed=seed, temperature=2.0, **NEVER_STOPS) for _ in range(2))
        return [text for out in calls for text in out.text]

    runs = [run(seed) for seed in (None, 5, jax.random.key(6), jax.random.PRNGKey(7))]
    assert len({text for texts in runs for text in texts}) == 4 * 16
    assert run(5) == runs[1]


def test_threads_with_settings_of_their_own_share_the_rollout(cluster):
    temperatures = [0.7, 0.7, 1.0, 0.7, 1.0]
    with ThreadPoolExecutor(5) as pool:
        outs = list(pool.map(lambda t: generate(cluster.rollout, temperature=t), temperatures))
    for out, temperature in zip(outs, temperatures, strict=True):
        assert_sampled_from(cluster.actor_trainer.model, out, temperature)


def test_new_weights_prompts_and_settings_compile_nothing(cluster):
    actor = cluster.actor_trainer.model
    with compiles_nothing():
        cluster.sync_weights(increment_global_steps=False)
        out = generate(cluster.rollout, ["b" * 50] * 40, max_tokens_to_generate=3, top_k=7)
        empty = generate(cluster.rollout, max_tokens_to_generate=0, return_logprobs=False)
    assert out.left_padded_prompt_tokens.shape == (40, 61) and max(map(len, out.tokens)) == 3
    assert empty.text == [""] * 8 and empty.logprobs is None
    assert_sampled_from(actor, generate(cluster.rollout))


def test_nan_is_an_error_and_other_weights_mend_it(cluster):
    actor = cluster.actor_trainer.model
    cluster.rollout.update_params(jax.tree.map(lambda x: x * np.nan, nnx.state(actor)))
    with pytest.raises(FloatingPointError, match="logits are NaN"):
        generate(cluster.rollout)
    cluster.rollout.update_params(nnx.state(actor))
    assert_sampled_from(actor, generate(cluster.rollout))


def test_a_failure_on_the_device_reaches_the_caller_and_the_next_call_works(cluster):
    failing = mock.patch.object(Runner, "turn", side_effect=MemoryError("out of memory"))
    with failing, pytest.raises(MemoryError, match="out of memory"):
        generate(cluster.rollout, PROMPTS * 4)  # More than the queues hold.
    assert_sampled_from(cluster.actor_trainer.model, generate(cluster.rollout))


def test_the_pool_and_the_weights_are_freed_for_training(cluster):
    def held():
        return list(map(weakref.ref, jax.tree.leaves(model_and_caches(cluster.rollout))))

    cluster.generate(PROMPTS)
    arrays = held()
    gc.disable()
    try:
        cluster.release_rollout_for_training()
        assert arrays and all(array() is None for array in arrays)
    finally:
        gc.enable()
    assert_sampled_from(cluster.actor_trainer.model, generate(cluster.rollout))


@pytest.mark.parametrize("offloads", [False, True])
def test_the_weights_that_were_given_are_sampled_from(cluster, offloads):
    graph, lora, base = nnx.split(cluster.actor_trainer.model, nnx.LoRAParam, ...)
    lora = jax.tree.map(lambda x: 2 * x, lora)
    with jax.set_mesh(cluster.r2m[tunix.Role.ROLLOUT]):
        cluster.rollout.update_params(lora)
        if offloads:
            cluster.rollout.release_for_training(free_weights=False)
        out = generate(cluster.rollout)
    assert_sampled_from(nnx.merge(graph, lora, base), out)


def test_weights_and_pool_are_split_over_the_mesh(cluster):
    cluster.generate(PROMPTS)
    model, caches = model_and_caches(cluster.rollout)
    weight = model.blocks[0].attention.k_proj.weight[...]
    pool = max(jax.tree.leaves(caches), key=lambda x: x.nbytes)
    assert weight.addressable_data(0).size * 2 == weight.size
    assert pool.addressable_data(0).size * 4 == pool.size


@pytest.mark.parametrize(
    ("prompts", "changes", "message"),
    [
        (PROMPTS, {"beam_size": 2}, "beam_size=2 is not supported"),
        (PROMPTS, {"return_logits": True}, "return_logits=True is not supported"),
        (PROMPTS, {"num_logprobs": 5}, "num_logprobs=5 is not supported"),
        (PROMPTS, {"max_tokens_to_generate": -1}, "max_tokens_to_generate must be at least 0"),
        (["a", "a" * 44], {}, "45 tokens of prompt 1 .* exceed kv_cache_size=64"),
        ([], {}, "must not be empty"),
    ],
)
def test_a_call_is_refused_by_name(cluster, prompts, changes, message):
    with pytest.raises(ValueError, match=message):
        generate(cluster.rollout, prompts, **changes)


def test_bad_tokens_and_weights_are_refused_and_nothing_is_lost(cluster):
    rollout = cluster.rollout
    with pytest.raises(ValueError, match="prompt 1 has the token 256, outside"):
        rollout.generate(None, CONFIG, prompt_token_ids=[[3], [3, VOCAB]])
    with pytest.raises(ValueError, match="params has value_head/w, which is no weight"):
        rollout.update_params({"value_head": {"w": np.ones(3)}})
    with pytest.raises(ValueError, match=r"final_norm/w must be \(24,\), got \(3,\)"):
        rollout.update_params({"final_norm": {"w": np.ones(3)}})
    assert_sampled_from(cluster.actor_trainer.model, generate(rollout))


def test_other_actors_are_refused_by_name():
    with pytest.raises(TypeError, match=r"one of Tunix's Llama3, .* got flax.*Linear"):
        rollout_of(nnx.Linear(1, 1, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match="experts are not supported, got num_experts=2"):
        rollout_of(make_actor("qwen3", num_experts=2, num_experts_per_tok=1))
    with pytest.raises(ValueError, match="both use_post_attn_norm and use_post_ffw_norm"):
        rollout_of(make_actor("gemma", use_post_attn_norm=True))
    qlora = qwix.LoraRule(
        module_path=".*up_proj", rank=2, alpha=2, weight_qtype="int8", act_qtype="int8"
    )
    with pytest.raises(ValueError, match=r"only weights may be quantised.* act_qtype='int8'"):
        rollout_of(make_actor("gemma", [qlora]))
    actor = make_actor("gemma")
    actor.layers[0].mlp.gain = nnx.Param(jnp.ones(1))
    with pytest.raises(ValueError, match="not supported, such as layers/0/mlp/gain"):
        rollout_of(actor)


def test_bad_sizes_are_refused_by_name():
    actor = make_actor("gemma")
    with pytest.raises(ValueError, match="kv_cache_size=64 tokens needs a memory of 16,384 bytes"):
        rollout_of(actor, memory="1KiB")
    with pytest.raises(ValueError, match="tensor_parallel_size=3 must be the 2 devices"):
        rollout_of(actor, mesh_of([0, 1]), dataclasses.replace(CONFIG, tensor_parallel_size=3))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "meshes", "options"),
    [
        ("gemma3", ([[0, 1]], [[2], [3]]), {}),
        ("llama3", ([[0], [1]],), {"offload_to_cpu": True}),
    ],
    ids=["on devices of its own", "offloaded"],
)
def test_grpo_trains_every_weight(family, meshes, options):
    cluster = make_cluster(make_actor(family), *(mesh_of(*rows) for rows in meshes), **options)
    assert_grpo_trains(cluster)


@pytest.mark.exhaustive
def test_replicas_of_shards_go_their_own_ways_with_one_kv_head_in_bfloat16():
    actor = make_actor("gemma3", num_kv_heads=1)
    config = dataclasses.replace(CONFIG, data_type=jnp.bfloat16, data_parallel_size=2)
    rollout = rollout_of(actor, mesh_of([0], [1], [2], [3]), config)
    out = generate(rollout, [LONG] * 4, top_p=0.9, top_k=9)  # The other replica is idle.
    completions = padded(out.tokens)
    expected = tunix_logprobs(actor, out.left_padded_prompt_tokens, completions, 0.7)
    seen = np.cumprod(completions != PAD, axis=1) > 0
    assert 1e-4 < np.abs(padded(out.logprobs) - expected)[seen].mean() < 0.1


@pytest.mark.exhaustive
def test_a_small_pool_grows_with_the_calls_up_to_its_memory():
    actor = make_actor("qwen2")
    rollout = rollout_of(actor, memory="32KiB")
    generate(rollout, [SHORT])
    assert_sampled_from(actor, generate(rollout, kv_cache_size=100))
    config = model_and_caches(rollout)[1].config
    assert (config.max_seqs, config.max_seq_len, config.pool_bytes) == (8, 100, 32 * 1024)


@pytest.mark.exhaustive
def test_the_agentic_learner_trains():
    from tunix.rl.agentic import agentic_grpo_learner as agentic

    class Parser:
        assistant_token = ""

        def parse(self, messages, **options):
            return " ".join(message["content"] for message in messages).strip()

        def update_assistant_end_tokens(self, tokens):
            return tokens, 0

    cluster = make_cluster(make_actor("qwen3"), mesh_of([0]))
    config = agentic.GRPOConfig(num_generations=4, beta=0.0, max_response_length=20)
    assert_grpo_trains(cluster, agentic.GRPOLearner(cluster, config, count_distinct, Parser()))
