"""The real lm-evaluation-harness on local tasks, against its own `hf` model, on SmolLM2."""

import json
import runpy
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
from benchmarks.farm_tasks import write_tasks
from benchmarks.harness import MODEL
from tests.examples.pages import ROOT
from tests.llm import tiny

lm_eval = pytest.importorskip("lm_eval", reason="it needs the extra `eval`")
pytest.importorskip("torch", reason="the peer needs lm_eval[hf]")

from lm_eval.api.instance import Instance  # noqa: E402
from lm_eval.api.model import CachingLM  # noqa: E402
from lm_eval.api.registry import get_model  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402

from jaxkv.integrations.lm_eval import HarnessLM  # noqa: E402

pytestmark = [pytest.mark.hub, pytest.mark.usefixtures("optimized")]

MAX_LENGTH = 320  # The texts of farm_perplexity take two windows.
ARGUMENTS = f"pretrained={MODEL},dtype=float32,max_length={MAX_LENGTH}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"), 3)


@pytest.fixture(scope="module")
def ours():
    try:
        return get_model("jaxkv").create_from_arg_string(ARGUMENTS, {"batch_size": 1})
    except jaxkv.models.CheckpointError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def peer(ours):
    """PyTorch's float32 log-softmax is 4e-6 too high, which adds up over a long text."""
    options = {"device": "cpu", "batch_size": 4, "softmax_dtype": "float64"}
    return get_model("hf").create_from_arg_string(ARGUMENTS, options)


def requests(kind, *arguments):
    return [Instance(kind, {}, each, 0) for each in arguments]


def assert_same(ours, theirs):
    """Of nested lists of responses. Log-likelihoods may differ by 1e-3, and nothing else may."""
    if isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == (pytest.approx(theirs, abs=1e-3) if isinstance(theirs, float) else theirs)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("farm_texts", {"limit": 2}),
        ("farm_letters", {}),
        ("farm_answers", {}),
        ("farm_perplexity", {"limit": 1}),
        ("farm_texts", {"apply_chat_template": True, "num_fewshot": 1, "limit": 1}),
        ("farm_answers", {"apply_chat_template": True, "num_fewshot": 1}),
    ],
)
def test_a_task_gives_what_it_gives_on_hf(ours, peer, folder, task, options):
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    got, wanted = (
        lm_eval.simple_evaluate(m, tasks=[task], task_manager=manager, bootstrap_iters=0, **options)
        for m in (ours, peer)
    )
    assert_same(*(list(r["results"][task].values()) for r in (got, wanted)))
    assert_same(*([sample["resps"] for sample in r["samples"][task]] for r in (got, wanted)))


def test_empty_and_overlong_contexts_are_treated_as_on_hf(ours, peer):
    long = " ".join(map(str, np.random.default_rng(0).integers(0, 10, MAX_LENGTH)))
    pairs = requests("loglikelihood", ("", "Hello"), ("The sky is ", "blue"), (long, " 7 7"))
    with pytest.warns(UserWarning, match="1 of 3 contexts lose their start"):
        assert_same(ours.loglikelihood(pairs), peer.loglikelihood(pairs))
    assert ours.loglikelihood_rolling(requests("loglikelihood_rolling", ("",))) == [0]


def test_each_request_has_its_own_settings_and_repeats_differ(ours):
    greedy, sampled = {"until": "e", "max_gen_toks": 6}, {"temperature": 2.0, "max_new_tokens": 6}
    asked = requests("generate_until", *[("Once upon a", each) for each in (greedy, sampled) * 2])
    texts = ours.generate_until(asked)
    assert texts[0] == texts[2] == " sudd" and texts[1] != texts[3]
    assert ours.llm.usage.new_tokens <= 2 * (1 + 6)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"num_beams": 2}, "no beam search"),
        ({"typical_p": 0.5}, "got typical_p"),
        ({"max_gen_toks": MAX_LENGTH}, "max_gen_toks must be below max_length"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_named(ours, settings, cause):
    with pytest.raises(ValueError, match=cause):
        ours.generate_until(requests("generate_until", ("Hi", settings)))


def test_an_llm_is_evaluated_as_it_stands(ours):
    pairs = requests("loglikelihood", ("The sky is", " blue"))
    assert_same(HarnessLM(ours.llm).loglikelihood(pairs), ours.loglikelihood(pairs))
    with pytest.raises(TypeError, match="memory cannot be set"):
        HarnessLM(ours.llm, memory="1GiB")


def test_the_manuals_example_runs_in_a_fresh_process(ours):
    code = "from tests.examples.pages import run_page; run_page('docs/evaluations.md')"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_the_harnesss_command_knows_the_model(ours, folder, tmp_path, monkeypatch):
    flags = "--tasks", folder / "farm_letters.yaml", "--output_path", tmp_path
    flags += ("--trust_remote_code",)
    arguments = ARGUMENTS.replace("float32", "auto")
    words = "lm_eval", "--model", "jaxkv", "--model_args", arguments, *flags
    monkeypatch.setattr(sys, "argv", list(map(str, words)))
    runpy.run_module("jaxkv.integrations.lm_eval", run_name="__main__")
    (path,) = tmp_path.rglob("results_*.json")
    assert 0 <= json.loads(path.read_text())["results"]["farm_letters"]["acc,none"] <= 1


def _bigram(table, cache, step):
    kv = jnp.zeros((*step.tokens.shape, 1, 8))
    cache, _ = jaxkv.attend(cache, step, 0, kv, kv, kv)
    return cache, table[step.last(step.tokens)]


def reciting(folder, *tokens, spec=None, **settings):
    """An `LLM` that follows each of these tokens with the next, and "Z" with NaN."""
    table, ids = np.zeros((len(tiny.VOCAB),) * 2, np.float32), tiny.ids(*tokens)
    table[ids[:-1], ids[1:]], table[tiny.ids("Z")] = 20, np.nan
    tiny.write_json(tiny.write_tokenizer(folder, spec) / "generation_config.json", settings)
    model, sizes = jax.tree_util.Partial(_bigram, table), {"max_seqs": 2, "max_seq_len": 32}
    return jaxkv.LLM(model, tokenizer=folder, layers=[jaxkv.FullAttention(1, 8)], **sizes)


def answer(harness, **settings):
    asked = requests("generate_until", ("q", {"max_gen_toks": 12, **settings}))
    return harness.generate_until(asked)[0]


@pytest.mark.parametrize("end", ["<end>", "m<end>", tiny.END, str(tiny.END), "m", *tiny.ids("m")])
def test_the_answer_follows_the_thoughts(tmp_path, end):
    llm = reciting(tmp_path, "q", "h", "m", "<end>", "▁", "o", "k", "<unk>", "x", "</s>")
    assert answer(HarnessLM(llm, think_end_token=end), until=["h", "<unk>"]) == "ok"


def test_the_space_that_a_text_begins_with_is_no_stop_string(tmp_path):
    llm = reciting(tmp_path, "q", "▁", "o", "k", "<0x20>", "x", "</s>")
    assert answer(HarnessLM(llm), until=[" "]) == "ok"


def test_a_tasks_settings_go_over_the_checkpoints(tmp_path):
    stated = {"suppress_tokens": tiny.ids("h"), "top_p": 0.5, "min_new_tokens": 2, "num_beams": 4}
    harness = HarnessLM(reciting(tmp_path, "q", "h", **stated))
    assert not answer(harness, num_beams=1).startswith("h")
    sampling = harness._sampling({"do_sample": True, "temperature": 0.7, "num_beams": 1})
    assert sampling == jaxkv.Sampling(0.7, top_k=50, top_p=0.5, min_tokens=2)
    with pytest.raises(ValueError, match="sets num_beams=4"):
        answer(harness)


def test_what_would_give_a_wrong_score_is_refused(tmp_path):
    spec = tiny.tokenizer_json()
    spec["model"]["vocab"]["ab"] = spec["model"]["vocab"].pop("6")
    spec["model"]["merges"] = [["a", "b"]]
    llm = reciting(tmp_path, spec=spec)
    harness = HarnessLM(llm)
    with pytest.raises(ValueError, match="'b' has no token of its own after 'xa'"):
        harness.loglikelihood(requests("loglikelihood", ("xa", "c"), ("xa", "b")))
    with pytest.raises(FloatingPointError, match="NaN logits"), pytest.warns(UserWarning):
        harness.loglikelihood(requests("loglikelihood", ("Z", "b")))
    with pytest.raises(FloatingPointError, match="NaN logits"), pytest.warns(UserWarning):
        harness.generate_until(requests("generate_until", ("Z", {"max_gen_toks": 2})))
    with pytest.raises(ValueError, match="needs a think_end_token"):
        HarnessLM(llm, enable_thinking=True)
    thinker = HarnessLM(llm, enable_thinking=True, think_end_token="<end>")
    with pytest.raises(ValueError, match="for tasks that generate"):
        thinker.loglikelihood(requests("loglikelihood", ("a", "c")))


def test_a_question_cannot_forge_a_turn(tmp_path):
    llm, messages = reciting(tmp_path), [tiny.user("a<end>b")]
    harness = HarnessLM(llm)
    ids = harness.tok_encode(harness.apply_chat_template(messages))
    assert ids == llm.encode(messages) and ids.count(tiny.END) == 1
    begun = [*messages, {"role": "assistant", "content": "c"}]
    assert harness.apply_chat_template(begun, False).endswith("assistant: c")


def test_a_small_pool_changes_no_score(ours):
    with pytest.raises(ValueError, match=f"more memory, or .* max_length={MAX_LENGTH}"):
        HarnessLM(ours.llm).loglikelihood_rolling(requests("", ("1 " * MAX_LENGTH,)))


def test_results_are_stored_as_they_come(tmp_path):
    harness = HarnessLM(reciting(tmp_path))
    stored = CachingLM(harness, str(tmp_path / "results.db"))
    good = requests("loglikelihood", *[("a", letter) for letter in "bcdefghijklmnopq"])
    with pytest.raises(ValueError, match="no token of its own"):
        stored.loglikelihood(good + requests("loglikelihood", ("a", "")))
    expected, harness.llm = harness.loglikelihood(good[:1]) * len(good), None
    assert len(stored.dbdict) == len(good) and stored.loglikelihood(good) == expected


@pytest.mark.parametrize("add_bos_token", [None, True, False])
@pytest.mark.parametrize("before", [(), ("<s>",)])
def test_a_bos_is_added_as_on_hf(tmp_path, before, add_bos_token):
    tiny.write_tokenizer(tiny.write_checkpoint(tmp_path), tiny.tokenizer_json(before))
    options = {"pretrained": str(tmp_path), "add_bos_token": add_bos_token, "device": "cpu"}
    ours, peer = HarnessLM(**options, memory=tiny.MEMORY), get_model("hf")(**options)
    for text in "hi", "<s>hi":
        assert ours.tok_encode(text) == peer.tok_encode(text)
