"""`LLM` on a model of the user's own, and with new weights."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxkv
from jaxkv import Sampling, models
from jaxkv.llm import requests
from tests.compiling import compiles_nothing
from tests.generation import toy
from tests.llm import tiny
from tests.llm.engines import after_turns
from tests.marks import slow
from tests.models.checkpoints import fixture_model

LONG = "the quick brown fox jumps over the lazy dog and "  # 50 tokens: three blocks.


@pytest.fixture(scope="module")
def retrained(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("retrained"), seed=1)


def test_a_decoder_runs_as_its_checkpoint_does_and_opens_its_files(llm, checkpoint, tmp_path):
    expected, model = llm.generate(LONG, 8), models.load(checkpoint)
    llm.save_cache(tmp_path / "cache")
    own = jaxkv.LLM(model, tokenizer=checkpoint, memory=tiny.MEMORY)
    own.restore_cache(tmp_path / "cache")
    text = own.generate(LONG, 8)
    assert (text, text.cached_tokens, own.usage.new_tokens) == (expected, 48, 8)
    assert own.model is model and repr(own) == "LLM(<Decoder>)"


@pytest.mark.slow
def test_a_token_budget_bounds_the_step_and_changes_no_token(llm, checkpoint):
    widths = []

    def spy(model, cache, step):
        widths.append(step.tokens.shape)
        return model(cache, step)

    model = jax.tree_util.Partial(spy, llm.model)
    options = {"tokenizer": checkpoint, "layers": llm.model.config.layers, "memory": tiny.MEMORY}
    assert jaxkv.LLM(model, token_budget=20, **options).generate(LONG, 8) == llm.generate(LONG, 8)
    assert (20,) in widths and (128,) not in widths
    with pytest.raises(ValueError, match="token_budget must be at least 1, got 0"):
        jaxkv.LLM(model, token_budget=0, **options)


def test_the_checkpoints_sampling_is_offered_and_greedy_stays_the_default(llm, tmp_path):
    settings = {"do_sample": True, "temperature": 2.0, "top_k": 20}
    tiny.write_json(tiny.write_checkpoint(tmp_path) / "generation_config.json", settings)
    warm = jaxkv.LLM(tmp_path, memory=tiny.MEMORY)
    assert (warm.checkpoint_sampling, llm.checkpoint_sampling) == (Sampling(2.0, 20), Sampling(0))
    assert warm.generate("hi", 8).tokens == llm.generate("hi", 8).tokens


@pytest.mark.slow
def test_a_hybrid_model_of_ones_own(checkpoint, tmp_path):
    layers, prompt = [toy.STATE, toy.FULL], [n % toy.VOCAB for n in range(40)]
    options = {"tokenizer": checkpoint, "memory": "64KiB", "max_seqs": 2, "max_seq_len": 128}
    llm = jaxkv.LLM(toy.model(toy.weights(0, 2)), layers=layers, **options)
    for seed in 0, 1:
        params = toy.weights(seed, 2)
        llm.model = toy.model(params)
        cold, warm = (llm.generate([prompt], 6, stop_tokens=())[0] for _ in range(2))
        exact = toy.logprobs(params, layers, prompt + cold.tokens)[39:-1]
        assert cold.tokens == warm.tokens == exact.argmax(1).tolist()
        assert (cold.cached_tokens, warm.cached_tokens) == (0, 32)
    llm.save_cache(tmp_path / "cache")
    llm.model = toy.model(toy.weights(0, 2))
    with pytest.raises(jaxkv.CacheError, match="fingerprint"):
        llm.restore_cache(tmp_path / "cache")
    with pytest.raises(ValueError, match="ids below 12, its tokenizer gave"):
        llm.generate("hi")


@pytest.mark.slow
def test_a_chat_resumes_before_the_tokens_that_its_template_drops(tmp_path):
    template = tiny.TEMPLATE.replace("assistant:{%", "assistant: think{%")
    tokenizer = tiny.write_tokenizer(tmp_path, chat_template=template)
    options = {"tokenizer": tokenizer, "memory": "64KiB", "max_seqs": 2, "max_seq_len": 128}
    params = toy.weights(0, 2, vocab=len(tiny.VOCAB))
    llm = jaxkv.LLM(toy.model(params), layers=[toy.STATE, toy.FULL], **options)
    for size in range(24, 40):  # A block ends at each of the prompt's last tokens in turn.
        first = [tiny.user("x" * size)]
        llm.chat(first, 20, salt=size, stop_tokens=())
        second = [*first, {"role": "assistant", "content": "a"}, tiny.user("b")]
        reply = llm.chat(second, 1, salt=size)
        assert reply.cached_tokens == (len(llm.encode(first)) - len("think")) // 16 * 16
        exact = toy.logprobs(params, [toy.STATE, toy.FULL], llm.encode(second))[-1]
        assert reply.logprobs == pytest.approx([exact.max()], abs=1e-3)


@pytest.mark.parametrize(
    "place", [lambda w: w, jax.device_get, lambda w: jax.device_put(w, jax.devices("cpu")[1])]
)
def test_new_weights_miss_the_old_prefixes_and_compile_nothing(llm, retrained, place):
    expected = tiny.greedy(retrained, llm.encode(LONG), 8)[0]
    assert llm.generate(LONG, 8).tokens != expected
    model = place(models.load(retrained))
    with compiles_nothing():
        llm.model = model
        text = llm.generate(LONG, 8)
    assert (text.tokens, text.cached_tokens) == (expected, 0) and llm.model is model


def test_weights_of_another_dtype_join_the_cache_from_wherever_they_lie(llm):
    (home,), elsewhere = llm.cache.pages.values.devices(), jax.devices("cpu")[1]
    llm.model = jax.device_put(
        jax.tree.map(lambda w: w.astype(jnp.float16) if w.ndim > 1 else w, llm.model), elsewhere
    )
    assert all(weight.devices() == {home} for weight in llm._served.weights.flat.weights)


def test_weights_on_the_host_run_on_the_default_platform(checkpoint):
    model = jax.device_put(models.load(checkpoint), jax.devices("cpu")[1])
    (home,) = jaxkv.LLM(
        model, tokenizer=checkpoint, memory=tiny.MEMORY
    ).cache.pages.values.devices()
    assert home == (jax.devices()[1] if jax.default_backend() == "cpu" else jax.devices()[0])


def test_a_sample_under_way_goes_on_with_the_new_weights_alone(llm, retrained):
    stream = llm.stream(LONG, 50, stop_tokens=())
    next(stream)
    (handle,) = llm._served.engine.worker.runner.handles
    llm.generate("hi", 40, stop_tokens=())  # By its end, the stream is waiting for its reader.
    known = handle.usage.new_tokens
    llm.model = models.load(retrained)
    list(stream)
    tokens = handle.samples[0].tokens
    expected = tiny.greedy(retrained, llm.encode(LONG) + tokens[:known], 50 - known)[0]
    assert expected and tokens[known:][: len(expected)] == expected


def test_a_call_runs_a_module_as_it_is_and_each_version_keeps_its_prefixes(llm, retrained):
    before, old = llm.generate(LONG, 8), jax.tree.map(jnp.copy, nnx.state(llm.model))
    nnx.update(llm.model, nnx.state(models.load(retrained)))
    after = llm.generate(LONG, 8)
    assert (after.tokens, after.cached_tokens) == (
        tiny.greedy(retrained, llm.encode(LONG), 8)[0],
        0,
    )
    nnx.update(llm.model, old)
    again = llm.generate(LONG, 8)
    assert (again.tokens, again.cached_tokens) == (before.tokens, 48)


@pytest.mark.filterwarnings("ignore:the model is not a pytree")
@pytest.mark.parametrize("is_closure", [False, slow(True)])
def test_a_call_sees_numpy_weights_that_changed_in_place(checkpoint, is_closure):
    params, prompt = toy.weights(0, 2), [n % toy.VOCAB for n in range(40)]
    model = (lambda *both: toy.paged(params, *both)) if is_closure else toy.model(params)
    options = {"tokenizer": checkpoint, "memory": "64KiB", "max_seqs": 2, "max_seq_len": 128}
    llm = jaxkv.LLM(model, layers=[toy.STATE, toy.FULL], **options)
    for change, cached in (0, 0), (0, 32), (1, 0):
        params["embed"][0] += change
        request = llm.submit(prompt, 4, stop_tokens=())
        exact = toy.logprobs(params, [toy.STATE, toy.FULL], prompt + request.result().tokens)
        assert request.result().logprobs == pytest.approx(exact[39:-1].max(1), abs=1e-4)
        assert request.result().cached_tokens == cached
        assert (request.usage.compile_seconds == 0) or not cached


def test_a_call_keeps_the_weights_that_it_was_made_with(llm, retrained):
    expected, request = llm.generate(LONG, 8), llm.submit(LONG, 8)
    nnx.update(llm.model, nnx.state(models.load(retrained)))
    assert request.result().tokens == expected.tokens


def test_a_model_may_gain_lora_layers(llm):
    llm.generate(LONG, 2)
    model, init = llm.model, {"b_initializer": nnx.initializers.normal(1), "rngs": nnx.Rngs(0)}
    for block in model.blocks:
        block.mlp.up_proj = nnx.LoRA(64, 2, 128, base_module=block.mlp.up_proj, **init)
    llm.model = model
    text = llm.generate("hi", 1)
    exact = jax.nn.log_softmax(model.forward(np.array([llm.encode("hi")], np.int32)))[0, -1]
    assert text.logprobs[0] == pytest.approx(float(exact.max()), abs=1e-4)
    assert llm.usage.compile_seconds > 0


def test_weights_that_were_donated_are_named_and_requests_outlive_that(llm, monkeypatch):
    expected, trained = llm.generate("f" * 9, 8), jax.tree.map(jnp.copy, llm.model)
    # A donation does this to every weight. Here it strikes in the middle of a turn.
    after_turns(monkeypatch, 3, llm._served.weights.flat.weights[0].delete)
    request = llm.submit("f" * 9, 8)
    monkeypatch.setattr(requests, "_PATIENCE", 0)
    with pytest.raises(ValueError, match=r"write llm\.model ="):
        request.result()
    assert not request.done
    monkeypatch.undo()
    threading.Timer(0.2, setattr, (llm, "model", trained)).start()  # As a trainer's thread does.
    assert request.result().tokens == expected.tokens


def test_a_model_that_does_not_fit_is_refused_and_the_old_one_stays(llm):
    expected, model = llm.generate(LONG, 4), llm.model
    with pytest.raises(ValueError, match="layers are not those of this LLM's cache"):
        llm.model = fixture_model("gemma3")
    smaller = jaxkv.models.DecoderConfig(**vars(model.config) | {"vocab_size": 8})
    with pytest.raises(ValueError, match="a vocabulary of 320, got 8"):
        llm.model = jaxkv.models.Decoder(smaller, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match="dot_general"):
        llm.model = jax.tree.map(lambda w: w.T if w.shape == (128, 64) else w, model)
    with pytest.raises(TypeError, match="must be callable"):
        llm.model = nnx.state(model)
    again = llm.generate(LONG, 4)
    assert llm.model is model and (again, again.cached_tokens) == (expected, 48)


def test_what_a_model_of_ones_own_lacks_is_named(checkpoint, tmp_path):
    params = toy.weights(0, 1)
    with pytest.raises(TypeError, match="needs a tokenizer"):
        jaxkv.LLM(toy.model(params), layers=[toy.FULL])
    with pytest.raises(TypeError, match="needs the layers"):
        jaxkv.LLM(toy.model(params), tokenizer=checkpoint)
    with pytest.raises(ValueError, match="dtype is for a checkpoint"):
        jaxkv.LLM(toy.model(params), "float32", tokenizer=checkpoint)
    options = {"tokenizer": checkpoint, "layers": [toy.FULL], "memory": "8KiB"}
    closed = jaxkv.LLM(lambda *both: toy.paged(params, *both), **options)
    jaxkv.check(closed.cache)
    with pytest.warns(UserWarning, match="not a pytree.*so it compiles anew"):
        closed.model = lambda *both: toy.paged(params, *both)
    with pytest.raises(ValueError, match="this model shows none"):
        closed.save_cache(tmp_path / "cache")
    split = models.load(checkpoint, mesh=jax.sharding.Mesh(jax.devices("cpu")[:2], ("model",)))
    with pytest.raises(ValueError, match="give LLM their mesh"):
        jaxkv.LLM(split, tokenizer=checkpoint)
