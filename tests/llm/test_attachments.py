"""Inputs, vectors and extras through `LLM`."""

import pickle

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

import jaxkv
from jaxkv import LLM  # Its modules must bind the real device before a test pretends to another.
from jaxkv.llm.tokenizer import Tokenizer
from tests.generation import attached, toy
from tests.generation.attached import image
from tests.llm import tiny
from tests.llm.engines import assert_holds_nothing, held
from tests.marks import exhaustive
from tests.platforms import pretend_to_be_on

LAYERS = [toy.FULL, toy.WINDOW]
PARAMS = toy.weights(0, 2, vocab=320) | {"position": np.zeros((512, toy.DIM), np.float32)}
PROMPT = np.random.default_rng(0).integers(4, 320, 30).tolist()
SHIFTS = np.random.default_rng(1).standard_normal((2, toy.DIM), np.float32)


@pytest.fixture
def serve(checkpoint):
    made = []

    def make(model=None, **options):
        model = model or attached.model(jax.device_put(PARAMS))
        usual = {"layers": LAYERS, "memory": "256KiB", "max_seq_len": 512, "block_size": 4}
        made.append(LLM(model, tokenizer=Tokenizer.load(checkpoint).pretrained, **usual | options))
        return made[-1]

    yield make
    for llm in made:
        assert_holds_nothing(llm)


def assert_follows(result, prompt=PROMPT, shift=0.0, embeddings=None):
    text = np.array(prompt + result.tokens)
    logprobs, hidden = attached.expected(PARAMS, LAYERS, text, shift, embeddings)
    before = np.arange(len(prompt) - 1, len(text) - 1)
    assert result.tokens
    np.testing.assert_allclose(result.logprobs, logprobs[before, text[before + 1]], atol=1e-4)
    np.testing.assert_allclose(result.extras["hidden"], hidden[before], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["cpu", "gpu", "replicas", exhaustive("guesses")])
def test_calls_of_every_form_share_an_engine_and_each_gives_what_it_would_alone(
    serve, where, monkeypatch
):
    pretend_to_be_on("gpu" if where == "gpu" else "cpu", monkeypatch)
    mesh = Mesh(np.array(jax.devices("cpu")[:2]), ("data",), axis_types=(AxisType.Auto,))
    options = {
        "replicas": {"mesh": mesh},
        "guesses": {"speculate": toy.Liar(jaxkv.SuffixDrafter(3))},
    }
    llm = serve(max_seqs=4, token_budget=16, **options.get(where, {}))
    cases = [
        (None, None),
        (0, None),
        (None, image(0, 9, 10)),
        (1, image(1, 20, 10, False)),
        (0, image(0, 9, 10)),
    ]
    stream = llm.stream(PROMPT, 80, stop_tokens=[])
    begun = next(stream)
    with held(llm):
        requests = [
            llm.submit(
                PROMPT,
                10,
                n=2,
                inputs=nth if nth is None else {"shift": SHIFTS[[nth]]},
                embeddings=own,
            )
            for nth, own in cases
        ]
    for request, (nth, embeddings) in zip(requests, cases, strict=True):
        for sample in request.result():
            assert_follows(sample, PROMPT, 0 if nth is None else SHIFTS[nth], embeddings)
    assert begun + "".join(stream) == llm.generate([PROMPT], 80, stop_tokens=[])[0]


@pytest.mark.slow
def test_images_hit_also_after_a_file_and_take_the_room_that_they_need(serve, tmp_path):
    llm, prompt = serve(), PROMPT * 11
    first, second = image(0, 9, 300), image(1, 9, 300)
    assert llm.generate([prompt], 1)[0].cached_tokens == 0
    results = llm.generate([prompt, prompt[:320], prompt], 3, embeddings=[first, first, second])
    assert [result.cached_tokens for result in results] == [8, 316, 8]
    assert_follows(results[2], prompt, 0, second)
    assert llm._served.engine.worker.runner.device.vector_room == 1024

    llm.save_cache(tmp_path / "cache")
    other = serve()
    other.restore_cache(tmp_path / "cache")
    rows = attached.stack(second)
    assert jaxkv.lookup(other.cache, [prompt], [330], embeddings=rows) == 328
    assert other.generate([prompt], 3, embeddings=second)[0].cached_tokens == 328


@pytest.mark.slow
def test_a_model_that_cannot_do_without_inputs(serve):
    def apply(params, shifts, cache, step):
        x = params["embed"][step.tokens] + shifts[step.inputs[step.rows]]
        cache, last = toy.run_layers(params, cache, step, x)
        return cache, last @ params["head"], {"hidden": last}

    llm = serve(jax.tree_util.Partial(apply, PARAMS, SHIFTS), max_seqs=4, token_budget=16)
    assert jaxkv.stats(llm.cache).cached_blocks == 0
    with pytest.raises(TypeError, match="not subscriptable"):
        llm.generate([PROMPT], 4)
    results = llm.generate([PROMPT] * 3, 4, inputs=[0, 1, 0])
    assert [result.cached_tokens for result in results] == [0, 0, 28]
    assert_follows(pickle.loads(pickle.dumps(results[1])), shift=SHIFTS[1])
    assert_follows(llm.score([(PROMPT[:4], PROMPT[4:])], inputs=1)[0], PROMPT[:4], SHIFTS[1])
    llm.model = jax.tree_util.Partial(apply, PARAMS, SHIFTS[::-1])
    assert_follows(llm.generate([PROMPT], 4, inputs=0)[0], shift=SHIFTS[1])


@pytest.mark.slow
def test_a_stop_string_cuts_the_extras_too(serve):
    llm = serve(max_seqs=4, token_budget=16)
    text = llm.generate([PROMPT], 20)[0]
    cut = llm.generate([PROMPT], 20, stop=next(char for char in text[4:] if char.isalpha()))[0]
    assert len(cut.extras["hidden"]) == len(cut.tokens) < 20


@pytest.mark.slow
def test_a_decoder_takes_any_id_in_a_vectors_place(llm):
    vectors = np.random.default_rng(0).standard_normal((3, 64), np.float32)
    embeddings, prompt = jaxkv.Embeddings(vectors, [1, 2, 3], True), [tiny.BOS, *[10**6] * 3, 50]
    (result,) = llm.generate([prompt], 1, embeddings=embeddings)
    logits = llm.model.forward(
        [prompt],
        embeddings=jax.tree.map(lambda x: x[None], embeddings.replace(positions=np.arange(1, 4))),
    )
    np.testing.assert_allclose(result.logprobs, jax.nn.log_softmax(logits[0, -1]).max(), atol=1e-5)
    assert result.extras is None
    with pytest.raises(ValueError, match="hidden_size of 64 features, got 8"):
        llm.generate("hello", embeddings=image(0, 1, 2))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        (
            {"embeddings": [None, image(0, 28, 3)]},
            "prompt 1: it has 30 tokens, and a vector for position 30",
        ),
        ({"embeddings": image(0, 1, 17)}, "Pass token_budget=17 or more"),
        ({"embeddings": image(0, 1, 2).replace(positions=[4, 4])}, "must be distinct"),
        ({"embeddings": attached.stack(image(0, 1, 2))}, r"must have shape \[S, features\]"),
        (
            {"embeddings": [image(0, 1, 2), jaxkv.Embeddings(np.ones((1, 3)), [0])]},
            r"float32\[8\] and then .* float32\[3\]",
        ),
        ({"embeddings": [None]}, "one for each of the 2 prompts"),
        ({"inputs": {"shift": SHIFTS[0]}}, "leading axis of 2"),
        ({"inputs": {"other": SHIFTS}}, "shift"),
    ],
)
def test_a_mistake_is_refused_at_the_call(serve, options, error):
    with pytest.raises((ValueError, KeyError), match=error):
        serve(max_seqs=4, token_budget=16).generate([PROMPT] * 2, **options)
