"""`jaxkv generate`, in the batch sizes that the tests of `LLM` compile."""

import gzip
import json

import pytest

from jaxkv import Sampling
from jaxkv.cli.prompts import read_file
from tests.llm.tiny import user

LONG = "the quick brown fox jumps over the lazy dog again"
SYSTEM = {"role": "system", "content": "be brief"}


def records(result):
    code, out, _ = result
    assert code == 0
    return [json.loads(line) for line in out.splitlines()]


def test_one_prompt_prints_its_text_alone(on_tiny, llm):
    assert on_tiny("generate", "hi") == (0, llm.generate("hi", 8) + "\n", "")
    assert on_tiny("generate", "--chat", "hi")[1] == llm.chat([user("hi")], 8) + "\n"


def test_several_prompts_get_headings_and_stats(on_tiny, llm):
    first, second = llm.generate([LONG, LONG + "!"], 8)
    code, out, err = on_tiny("generate", LONG, LONG + "!", "--stats")
    assert (code, out) == (0, f"[1] {LONG}\n{first}\n\n[2] {LONG}!\n{second}\n")
    assert err.startswith("103 prompt tokens, 48 reused; 16 new in ")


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
    data = "\n".join(map(json.dumps, lines)).encode()
    plain = records(on_tiny("generate", "--file", "-", "--json", stdin=data))
    assert [r["text"] for r in plain] == llm.generate(["one", [user("two")], [SYSTEM]], 8)
    led = records(on_tiny("generate", "--file", "-", "--json", "--system", "be brief", stdin=data))
    chats = [[SYSTEM, user("one")], [SYSTEM, user("two")], [SYSTEM]]
    assert [r["text"] for r in led] == llm.chat(chats, 8)


def test_a_dash_is_all_of_standard_input(on_tiny):
    data = "\ufeffone\r\n\r\n  two\r\n".encode()
    assert records(on_tiny("generate", "-", "--json", stdin=data))[0]["prompt"] == "one\n\n  two"


@pytest.mark.parametrize("text", ["é one\ntwo\n", '{"prompt": "é one"}\n"two"\n'])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.rstrip().encode(),
        lambda text: text.replace("\n", " \r\n\r\n").encode("utf-8-sig"),
        lambda text: f"\n{text}".encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_files_read_the_same_however_they_were_saved(tmp_path, text, save):
    (tmp_path / "prompts").write_bytes(save(text))
    assert [prompt for _, prompt in read_file(str(tmp_path / "prompts"))] == ["é one", "two"]


@pytest.mark.parametrize(("name", "text"), [("a.csv", "id,prompt\n1,hi"), ("a", '[\n"hi"\n]')])
def test_a_table_or_json_over_many_lines_is_not_taken_for_prompts(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match="one prompt on each line"):
        read_file(str(tmp_path / name))


def test_a_txt_file_or_format_keeps_json_as_text(tmp_path):
    for name, format in (("a.txt", "auto"), ("a.jsonl", "text")):
        (tmp_path / name).write_text('{"name":')
        assert read_file(str(tmp_path / name), format)[0][1] == '{"name":'


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a"', "expected one JSON value"),
        ('{"question": "a"}', 'expected a field "prompt" or "messages", got the fields question'),
        ('{"prompt": null}', '"prompt" is null'),
        ('["one", "two"]', "expected one prompt on the line, got an array"),
        ('{"prompt": 3}', '"prompt" must be a string, got 3'),
        ('{"prompt": "a", "messages": []}', "expected either"),
        ('{"messages": [{"role": "user"}]}', "a message must be like"),
        ('{"messages": []}', "a conversation must have at least one message"),
        ('"\\ud800"', "character 1 is not valid Unicode"),
        (json.dumps("a" * 2000), "it must be shorter than max_seq_len=1024, got 2002 tokens"),
    ],
    ids=range(10),
)
@pytest.mark.parametrize("before", ["", '{"prompt": "fine"}'])
def test_a_bad_line_is_named(on_tiny, tmp_path, before, line, message):
    path = tmp_path / "prompts.jsonl"
    path.write_text(f"{before}\n\n{line}\n")
    code, out, err = on_tiny("generate", "--file", path)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert err.startswith(f"jaxkv: {path}, line 3: {message}")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "expected a PROMPT"),
        (["-"], "standard input must hold a prompt"),
        (["-", "--file", "-"], "can be read once"),
        (["--file", "-"], "at least one prompt"),
        (["--file", "missing.txt"], "missing.txt: No such file"),
        (["hi", "-n", "0"], "-n: expected a whole number of at least 1, got '0'"),
        (["hi", "--temperature", "-1"], "temperature must be"),
        (["hi", "--seed", "-1"], "seed must be at least 0"),
        (["hi", "--top-k", "9" * 30], "top_k must be"),
        (["hi", "--memory", "lots"], "a size such as 512MiB"),
        (["hi", "--memory", "2"], "Give a unit"),
        (["hi", "--block-size", "4096"], "memory must hold a block of 2,097,152 bytes"),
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
