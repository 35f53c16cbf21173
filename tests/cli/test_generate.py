"""`jaxkv generate`, in the batch sizes that the tests of `LLM` compile."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxkv import Sampling
from jaxkv.cli.printing import to_json
from tests.llm import tiny
from tests.llm.tiny import user

LONG = "the quick brown fox jumps over the lazy dog again"
SYSTEM = {"role": "system", "content": "be brief"}


def records(result):
    code, out, _ = result
    assert code == 0
    return [json.loads(line, parse_constant=pytest.fail) for line in out.splitlines()]


def jsonl(*lines):
    return "\n".join(map(json.dumps, lines)).encode()


def batch(custom_id, **body):
    url = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "any", **body}}


def test_one_prompt_prints_its_text_alone(on_tiny, llm):
    assert on_tiny("generate", "hi") == (0, llm.generate("hi", 8) + "\n", "")
    assert on_tiny("generate", "--chat", "hi")[1] == llm.chat([user("hi")], 8) + "\n"


def test_several_prompts_get_headings_and_stats(on_tiny, llm):
    first, second = llm.generate([LONG, LONG + "!"], 8)
    code, out, err = on_tiny("generate", LONG, LONG + "!", "--stats")
    assert (code, out) == (0, f"[1] {LONG}\n{first}\n\n[2] {LONG}!\n{second}\n")
    assert err.startswith("103 prompt tokens, 48 reused; 16 new in ")


def test_a_heading_has_the_custom_id_and_the_last_message(on_tiny, llm):
    data = jsonl(batch("a", messages=[user([{"type": "text", "text": "hi"}])]), [user("hi")])
    reply = llm.chat([user("hi")], 8)
    assert (
        on_tiny("generate", "--file", "-", stdin=data)[1] == f"[a] hi\n{reply}\n\n[2] hi\n{reply}\n"
    )


def test_samples_as_json(on_tiny, llm):
    expected = llm.generate("hi", 8, n=2, sampling=Sampling(top_k=20), seed=4)
    got = records(on_tiny("generate", "hi", "-n", 2, "--top-k", 20, "--seed", 4, "--json"))
    assert got[0]["tokens"] != got[1]["tokens"]
    for number, (record, text) in enumerate(zip(got, expected, strict=True)):
        assert record == {
            "index": 0,
            "sample": number,
            "prompt": "hi",
            "text": text,
            "finish": "length",
            "prompt_tokens": 4,
            "cached_tokens": 0,
            "tokens": text.tokens,
            "logprobs": text.logprobs,
        }


def test_a_file_mixes_prompts_and_conversations(on_tiny, llm):
    lines = [{"prompt": "one", "id": 7}, {"messages": [user("two")]}, {"messages": [SYSTEM]}]
    data = jsonl(*lines)
    plain = records(on_tiny("generate", "--file", "-", "--json", stdin=data))
    assert [r["text"] for r in plain] == llm.generate(["one", [user("two")], [SYSTEM]], 8)
    led = records(on_tiny("generate", "--file", "-", "--json", "--system", "be brief", stdin=data))
    chats = [[SYSTEM, user("one")], [SYSTEM, user("two")], [SYSTEM]]
    assert [r["text"] for r in led] == llm.chat(chats, 8)


def test_token_ids_run_as_given(on_tiny, llm):
    ids = llm.encode("hi")[1:]
    stdin = ",".join(map(str, ids)).encode()
    (got,) = records(on_tiny("generate", "--file", "-", "--format", "ids", "--json", stdin=stdin))
    assert (got["prompt_token_ids"], got["prompt_tokens"]) == (ids, len(ids))
    assert got["tokens"] == llm.generate([ids], 8)[0].tokens


def test_a_batch_line_is_sampled_as_it_asks(on_tiny, llm):
    greedy = llm.generate("hi", 8)
    data = jsonl(
        batch("short", prompt="hi", max_tokens=3),
        batch("long", prompt="hi", max_tokens=99, stop=greedy[2:4]),
        batch("drawn", messages=[user("hi")], seed=5, top_p=0.9, top_k=-1, logit_bias={}),
    )
    short, long, drawn = records(on_tiny("generate", "--file", "-", "--json", stdin=data))
    assert [r["custom_id"] for r in (short, long, drawn)] == ["short", "long", "drawn"]
    assert short["tokens"] == greedy.tokens[:3]
    assert (long["text"], long["finish"]) == (greedy.partition(greedy[2:4])[0], "stop")
    assert drawn["tokens"] == llm.chat([user("hi")], 8, sampling=Sampling(top_p=0.9), seed=5).tokens

    data = jsonl(batch("hot", prompt="hi", temperature=9, max_tokens=99, n=2))
    got = records(on_tiny("generate", "--file", "-", "--json", "--temperature", 0, stdin=data))
    assert [r["tokens"] for r in got] == [greedy.tokens] * 2
    got = records(on_tiny("generate", "hi", "--file", "-", "--json", stdin=data))
    assert [(r["index"], r["sample"]) for r in got] == [(0, 0), (1, 0), (1, 1)]


def test_only_lines_of_one_salt_share(on_tiny):
    data = jsonl(*({"prompt": LONG, "cache_salt": salt} for salt in "aba"))
    got = records(on_tiny("generate", "--file", "-", "--json", stdin=data))
    assert [r["cached_tokens"] for r in got] == [0, 0, 48]


def test_stop_strings_and_penalties(on_tiny, llm):
    text = llm.generate("hi", 8)
    _, out, _ = on_tiny("generate", "hi", "--stop", "never said", "--stop", text[2:4])
    assert out == text.partition(text[2:4])[0] + "\n"
    penalties = {"repetition_penalty": 0.5, "presence_penalty": -1, "frequency_penalty": -0.5}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in penalties.items()]
    (got,) = records(on_tiny("generate", "hi", "--json", *flags))
    assert got["tokens"] == llm.generate("hi", 8, sampling=Sampling(0.0, **penalties)).tokens
    assert got["tokens"] != text.tokens


def test_the_checkpoints_sampling_is_asked_for_and_overridden(command, llm, tmp_path):
    settings = {"do_sample": True, "temperature": 2.0, "top_k": 30, "top_p": 0.9}
    tiny.write_json(tiny.write_checkpoint(tmp_path) / "generation_config.json", settings)

    def tokens(*flags):
        usual = "--json", "--memory", tiny.MEMORY, "--max-new-tokens", 8
        return records(command("generate", tmp_path, "hi", *usual, *flags))[0]["tokens"]

    assert tokens() == llm.generate("hi", 8).tokens
    expected = llm.generate("hi", 8, sampling=Sampling(2.0, 9, 0.9), seed=1).tokens
    assert tokens("--checkpoint-sampling", "--top-k", 9, "--seed", 1) == expected != tokens()


def test_template_arguments_of_the_flag_and_of_a_line(command, tmp_path):
    template = "{{ mood }}{% for t in tools or [] %}{{ t.function.name }}{% endfor %}"
    folder = tiny.write_checkpoint(tmp_path, chat_template=template + tiny.TEMPLATE)
    chat, tools = [user("hi")], [{"type": "function", "function": {"name": "tide"}}]
    data = jsonl(
        {"text": "hi"},
        {"messages": chat, "tools": tools},
        {"prompt": chat, "chat_template_kwargs": {"mood": "ok"}},
    )
    words = "--file", "-", "--json", "--memory", tiny.MEMORY, "--max-new-tokens", 1
    result = command("generate", folder, *words, "--template-args", '{"mood": "merry"}', stdin=data)
    bare = len("▁Suser: hiEassistant:")
    assert [r["prompt_tokens"] - bare for r in records(result)] == [5, 9, 2]


def with_head(folder, change):
    weights = load_file(tiny.write_checkpoint(folder) / "model.safetensors")
    change(weights["lm_head.weight"])
    save_file(weights, folder / "model.safetensors")
    return folder, "--memory", tiny.MEMORY, "--max-new-tokens", 2


def test_special_tokens_are_kept_on_request(command, tmp_path):
    model = with_head(tmp_path, lambda head: head.fill(0))  # A tie goes to the first, <unk>.
    assert command("generate", *model, "hi")[1] == "\n"
    assert command("generate", *model, "hi", "--keep-special-tokens")[1] == "<unk><unk>\n"
    line = jsonl({"prompt": "hi", "skip_special_tokens": False, "max_tokens": 1})
    assert "--keep-special-tokens does" in command("generate", *model, "--file", "-", stdin=line)[2]
    kept = command("generate", *model, "--file", "-", "--keep-special-tokens", stdin=line)
    assert kept[1] == "<unk>\n"
    assert command("chat", *model, "--keep-special-tokens", stdin=b"hi")[1] == "<unk><unk>\n"


def test_nan_logits_are_told_of(command, tmp_path):
    model = with_head(tmp_path, lambda head: head.fill(np.nan))
    for name, *words in (["generate", "hi"], ["chat"], ["generate", "hi", "--json"]):
        with pytest.warns(UserWarning, match="NaN"):
            result = command(name, *model, *words, stdin=b"hi")
    assert records(result)[0]["finish"] == "error"


def test_json_is_valid_whatever_a_line_holds(on_tiny):
    data = jsonl({"custom_id": "\udc80😀", "messages": [user("hi") | {"weight": np.nan}]})
    (got,) = records(on_tiny("generate", "--file", "-", "--json", stdin=data))
    assert (got["custom_id"], got["messages"][0]["weight"]) == ("\ufffd😀", None)
    assert to_json({"\ud800": [-np.inf, 0.5]}) == '{"\\ufffd": [null, 0.5]}'


def test_a_dash_is_all_of_standard_input(on_tiny):
    data = "\ufeffone\r\n\r\n  two\r\n".encode()
    assert records(on_tiny("generate", "-", "--json", stdin=data))[0]["prompt"] == "one\n\n  two"


BAD_LINES = [
    ('{"prompt": "a"', "expected one JSON value"),
    ('{"custom_id": "mine", "prompt": "a", "suffix": "b"}', '"suffix" changes the prompt'),
    ('{"body": {"prompt": "a", "temperature": NaN}}', "temperature must be finite"),
    ('{"body": {"prompt": "a", "top_p": [0.5]}}', "top_p must be a number"),
    ('{"body": {"prompt": "a", "max_tokens": "9"}}', "max_new_tokens must be an integer"),
    ('{"body": {"prompt": "a", "stop": [3]}}', "stop must be strings"),
    ('{"messages": [{"role": "user"}]}', "a message must be like"),
    ('{"body": {"prompt": "a", "logit_bias": {"x": 1}}}', 'the keys of "logit_bias" must be token'),
    ('{"prompt": "a", "tool_choice": "required"}', "tool_choice asks for a call"),
    ('{"prompt": "a", "n": 1000000000}', "n must be at most 65,536"),
    ('{"messages": ' + "[" * 10**5, "JSON must be nested at most 64 deep"),
    (json.dumps({"messages": [SYSTEM], "tools": [{"name": "f"}]}), "the chat template has no"),
    ('{"messages": []}', "a conversation must have at least one message"),
    ('"\\ud800"', "character 1 is not valid Unicode"),
    (json.dumps("a" * 2000), "it must be shorter than max_seq_len=1024, got 2002 tokens"),
    ("caf\udce9", "column 4 is not UTF-8"),
    ("a" * 400_001, "a line must have at most 200,000 characters"),
]


def test_a_bad_line_is_named_and_the_others_run(on_tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxkv.lines.MAX_LINE", 200_000)
    path, (lines, messages) = tmp_path / "prompts.jsonl", zip(*BAD_LINES, strict=True)
    path.write_text("\n".join(['"fine"', "", *lines, '"fine"']), errors="surrogateescape")
    code, out, err = on_tiny("generate", "--file", path, "--json")
    first, *bad, last = map(json.loads, out.splitlines())
    assert code == 1 and first["tokens"] == last["tokens"] and last["index"] == len(lines) + 1
    assert err.splitlines() == [f"jaxkv: {record['error']}" for record in bad]
    for index, (record, message) in enumerate(zip(bad, messages, strict=True), 1):
        assert (record["index"], record["finish"]) == (index, "error")
        assert record["error"].startswith(f"{path}, line {index + 2}: {message}")
    assert bad[1]["custom_id"] == "mine"

    path.write_text(lines[0])
    code, out, err = on_tiny("generate", "--file", path)
    assert (code, out, err.count("\n")) == (1, "", 1) and f"line 1: {messages[0]}" in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "expected a PROMPT"),
        (["-"], "standard input must hold a prompt"),
        (["-", "--file", "-"], "can be read once"),
        (["--file", "-"], "at least one prompt"),
        (["--file", "missing.txt"], "missing.txt: No such file"),
        (["hi", "-n", "0"], "-n: expected a whole number of at least 1, got '0'"),
        (["hi", "-n", "1000000000"], "n must be at most 65,536"),
        (["hi", "--temperature", "-1"], "temperature must be"),
        (["hi", "--seed", "-1"], "seed must be at least 0"),
        (["hi", "--top-k", "9" * 30], "top_k must be"),
        (["hi", "--top-p", "nan"], "top_p must be between 0 and 1"),
        (["hi", "--repetition-penalty", "0"], "repetition_penalty must be"),
        (["hi", "--stop", ""], "stop must be strings that are not empty"),
        (["hi", "--template-args", "{tools: 1}"], "expected one JSON value"),
        (["hi", "--template-args", "[1]"], "expected a JSON object"),
        (["hi", "--memory", "lots"], "a size such as 512MiB"),
        (["hi", "--memory", "2"], "Give a unit"),
        (["hi", "--block-size", "4096"], "memory must hold a block of 2,097,152 bytes"),
        (["--file", "/dev/zero", "--json"], "/dev/zero, line 1: "),
        (["hi", "--seed", 2**64], "seed must be at most"),
        (["hi", "--output", "-"], "--output must name a regular file"),
        (["hi", "--output", "missing/out"], "a folder that can be written"),
        (["--file", "in", "--output", "./in"], "--output must differ from --file"),
        (["hi", "--file", "missing.txt"], "missing.txt: No such file"),
        (["hi", "--cache", "missing/cache"], "a folder that can be written"),
    ],
)
def test_a_mistake_is_one_line(on_tiny, words, message):
    code, out, err = on_tiny("generate", *words)
    assert code in (1, 2) and not out and err.count("\n") == 1 and message in err


def test_cache_file_carries_prefixes_to_the_next_run(on_tiny, tmp_path):
    path = tmp_path / "cache"
    (cold,), (warm,) = (records(on_tiny("generate", LONG, "--json", "--cache", path)) for _ in "ab")
    assert (cold["cached_tokens"], warm["cached_tokens"]) == (0, 48)
    assert cold["tokens"] == warm["tokens"]

    path.write_text("my notes")
    code, _, err = on_tiny("generate", LONG, "--cache", path)
    assert code == 1 and "cannot restore" in err and path.read_text() == "my notes"


@pytest.mark.slow
def test_host_memory_brings_back_what_the_pool_evicted(on_tiny):
    data = jsonl(*({"prompt": LONG, "cache_salt": salt} for salt in "abcda"))
    small = "--file", "-", "--json", "--stats", "--memory", "64KiB", "--max-seqs", 1
    alone = on_tiny("generate", *small, stdin=data)
    tiered = on_tiny("generate", *small, "--host-memory", "1MiB", stdin=data)
    assert [records(run)[-1]["cached_tokens"] for run in (alone, tiered)] == [0, 48]
    assert "48 from the host" in tiered[2] and "from the host" not in alone[2]
    assert records(tiered)[-1]["tokens"] == records(alone)[-1]["tokens"]
