"""Tokenising, stop tokens, decoding in pieces, and chat templates. Nothing here compiles."""

import codecs

import pytest

from jaxkv.llm.tokenizer import Tokenizer
from jaxkv.models import CheckpointError, hub
from tests.llm import tiny
from tests.llm.tiny import BOS, END, EOS, VOCAB, user, write_json, write_tokenizer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def ids(*tokens):
    return [VOCAB.index(token) for token in tokens]


@pytest.fixture
def make(tmp_path):
    return lambda spec=None, **settings: Tokenizer(write_tokenizer(tmp_path, spec, **settings))


@pytest.mark.parametrize("text", ["hi", "<s>hi", "<s><s>hi"])
@pytest.mark.parametrize("source", ["tokenizer.json", "add_bos_token"])
def test_a_prompt_has_exactly_one_bos(make, text, source):
    asked = make(tiny.tokenizer_json(before=()), add_bos_token=True)
    encoded = (make() if source == "tokenizer.json" else asked).encode(text)
    assert encoded[0] == BOS and encoded.count(BOS) == 1 and encoded[-2:] == ids("h", "i")


@pytest.mark.parametrize("template", [tiny.TEMPLATE, tiny.TEMPLATE.replace("{{ bos_token }}", "")])
def test_a_chat_has_exactly_one_bos(make, template):
    tokenizer = make(chat_template=template)
    encoded = tokenizer.encode(tokenizer.render([user("hi")]))
    assert encoded[0] == BOS and encoded.count(BOS) == 1


def test_a_model_without_a_bos_gets_none_and_no_prompt_gets_an_eos(make):
    assert make(tiny.tokenizer_json((), ("</s>",))).encode("hi") == ids("▁", "h", "i")


def test_saved_truncation_and_padding_are_ignored(make):
    spec = tiny.tokenizer_json() | {
        "truncation": {"max_length": 2, "stride": 0, "strategy": "LongestFirst"},
        "padding": {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0},
    }
    assert make(spec).encode("abc") == ids("<s>", "▁", "a", "b", "c")


@pytest.mark.parametrize(
    ("config", "generation", "eos_token", "expected"),
    [
        ({"eos_token_id": 7}, {"eos_token_id": [9, 7, 8]}, "</s>", [EOS, 7, 8, 9]),
        ({"eos_token_id": None}, {"eos_token_id": 0}, {"content": "<end>"}, [0, END]),
        ({"text_config": {"eos_token_id": [5]}}, {}, None, [5]),
        ({}, {"eos_token_id": None}, "<missing>", []),
    ],
)
def test_stop_tokens_are_the_union(make, tmp_path, config, generation, eos_token, expected):
    write_json(tmp_path / "config.json", config)
    write_json(tmp_path / "generation_config.json", generation)
    assert make(eos_token=eos_token).stop_tokens == expected


def test_a_stop_token_of_the_wrong_type_is_named(make, tmp_path):
    write_json(tmp_path / "generation_config.json", {"eos_token_id": "2"})
    with pytest.raises(CheckpointError, match=r"generation_config.json: eos_token_id .* got '2'"):
        make()


def test_pieces_hold_whole_characters(make):
    tokenizer = make()
    tokens = tokenizer.encode("é 日🙂 x")
    assert list(tokenizer.pieces(tokens, continues=False)) == ["é", " ", "日", "🙂", " ", "x"]
    assert "".join(tokenizer.pieces(tokens[:-3], continues=False)) == "é 日"  # Cut inside 🙂.


def test_a_continuation_keeps_its_leading_space(make):
    assert "".join(make().pieces(ids("▁", "h", "i"), continues=True)) == " hi"
    assert "".join(make().pieces(ids("▁", "h", "i"), continues=False)) == "hi"


def test_bad_bytes_and_unknown_ids_lose_no_later_text(make):
    tokens = [*ids("<0xFF>", "h"), len(VOCAB) + 5, *ids("<end>", "i")]
    assert "".join(make().pieces(tokens, continues=True)) == "\ufffdhi"


def test_a_template_file_wins_over_the_config(make, tmp_path):
    source = (
        "{% for m in messages %}\r\n  {% if m %}\r\n{{ m.content }}é\r\n{% endif %}{% endfor %}"
    )
    (tmp_path / "chat_template.jinja").write_bytes(codecs.BOM_UTF8 + source.encode())
    assert make().render([user("hi")]) == "hié\n"


def test_templates_by_name_and_from_a_processor(make, tmp_path):
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "yes"}]
    assert make(chat_template=named).render([user("hi")]) == "yes"
    write_json(tmp_path / "chat_template.json", {"chat_template": "{{ eos_token }}"})
    assert make(chat_template=None).render([user("hi")]) == "</s>"


def test_templates_get_the_helpers_that_they_expect(make):
    source = (
        "{% for m in messages %}{% generation %}{{ m | tojson }}{% endgeneration %}{% break %}"
        "{% endfor %}{{ strftime_now('%%') }}{{ tools is none }}{{ thinking }}"
    )
    text = make(chat_template=source).render([user("<é>"), user("no")], {"thinking": 3})
    assert text == '{"role": "user", "content": "<é>"}%True3'


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "has no chat template"),
        ("\n{% if %}", "line 2 of the chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
    ],
)
def test_a_template_that_fails_says_why(make, source, message):
    with pytest.raises(ValueError, match=message):
        make(chat_template=source).render([user("hi")])


def test_a_missing_or_broken_tokenizer_is_named(make, tmp_path):
    with pytest.raises(CheckpointError, match=r"has no tokenizer\.json"):
        Tokenizer(tmp_path)
    with pytest.raises(CheckpointError, match=r"tokenizer\.json is not a usable tokenizer"):
        make({"model": 3})


@pytest.mark.hub
def test_smollm2_is_tokenised_as_transformers_does():
    try:
        hub.fetch(SMOLLM2, ["tokenizer.json"])
    except CheckpointError as error:
        pytest.skip(str(error))
    tokenizer = Tokenizer(SMOLLM2)
    assert tokenizer.stop_tokens == [2]
    assert tokenizer.encode("Water boils at a temperature of") == [
        12615,
        36411,
        418,
        253,
        2779,
        282,
    ]
    encoded = tokenizer.encode(tokenizer.render([{"role": "system", "content": "é"}, user("🙂")]))
    assert encoded == [
        1,
        9690,
        198,
        2756,
        2,
        198,
        1,
        4093,
        198,
        10813,
        38887,
        2,
        198,
        1,
        520,
        9531,
        198,
    ]
    assert "".join(tokenizer.pieces(encoded, False)) == "system\né\nuser\n🙂\nassistant\n"
