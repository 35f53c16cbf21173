"""A checkpoint's tokenizer, its chat templates and its settings. Nothing here compiles."""

import codecs
import json

import pytest
import tokenizers

from jaxkv import Sampling
from jaxkv.llm.generation_config import GenerationConfig
from jaxkv.llm.tokenizer import MAX_CHARACTERS, Tokenizer
from jaxkv.models import CheckpointError
from tests.llm import tiny
from tests.llm.tiny import BOS, EOS, VOCAB, ids, user, write_json

TOOLS = [{"type": "function", "function": {"name": "weigh"}}]
SAID = "{{ messages[0].content }}"


def rendered(tokenizer, messages, **template_args):
    return tokenizer.decode(tokenizer.encode(messages, template_args), skip_special_tokens=False)


@pytest.mark.parametrize("text", ["hi", "<s>hi", "<s><s>hi"])
def test_a_text_has_exactly_one_bos(make_tokenizer, text):
    encoded = make_tokenizer().encode(text)
    assert encoded[0] == BOS and encoded.count(BOS) == 1 and encoded[-2:] == ids("h", "i")


@pytest.mark.parametrize("count", [0, 1, 2])
def test_a_chat_has_the_bos_tokens_that_its_template_writes(make_tokenizer, count):
    tokenizer = make_tokenizer(chat_template="{{ bos_token }}" * count + SAID)
    assert tokenizer.encode([user("hi")]).count(BOS) == count


def test_a_model_without_a_bos_gets_none_and_no_prompt_gets_an_eos(make_tokenizer):
    assert make_tokenizer(tiny.tokenizer_json((), ("</s>",))).encode("hi") == ids("▁", "h", "i")


def test_saved_truncation_and_padding_are_ignored(make_tokenizer):
    padding = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0}
    spec = tiny.tokenizer_json() | {
        "truncation": {"max_length": 2, "stride": 0, "strategy": "LongestFirst"},
        "padding": padding | {"pad_type_id": 0, "pad_token": "<unk>"},
    }
    assert make_tokenizer(spec).encode("abc") == ids("<s>", "▁", "a", "b", "c")


def test_tokens_that_only_the_config_lists_are_tokens(make_tokenizer):
    think, done = len(VOCAB), len(VOCAB) + 1
    added = {think: {"content": "<think>"}, done: {"content": "<done>", "special": True}}
    tokenizer = make_tokenizer(added_tokens_decoder=added, eos_token="<done>")
    assert tokenizer.encode("<think><done>") == [BOS, think, done]
    assert tokenizer.stop_tokens == {done} and tokenizer.decode([think, done]) == "<think>"


def test_a_llama_tokenizer_that_is_not_legacy_puts_no_space_behind_a_special_token(make_tokenizer):
    spec = tiny.tokenizer_json() | {"normalizer": {"type": "Prepend", "prepend": "▁"}}
    tokenizer = make_tokenizer(spec, tokenizer_class="LlamaTokenizer", legacy=False)
    assert tokenizer.encode("a<end>b")[-2:] == ids("<end>", "b")


def test_the_checkpoints_own_code_is_never_run(make_tokenizer, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    write_json(tmp_path / "config.json", {"model_type": "llama"})
    own = {"auto_map": {"AutoTokenizer": ["own.Slow", "own.Fast"]}}
    with pytest.raises(CheckpointError, match="code of its own, which is not run"):
        make_tokenizer(tokenizer_class="Fast", **own)
    tokenizer = make_tokenizer(tokenizer_class="LlamaTokenizerFast", **own)
    assert tokenizer.encode("hi")[-2:] == ids("h", "i") and not (tmp_path / "ran").exists()


def test_a_tokenizer_may_be_given_as_an_object(make_tokenizer):
    loaded = make_tokenizer()
    bare = Tokenizer.of(tokenizers.Tokenizer.from_str(json.dumps(tiny.tokenizer_json())))
    assert bare.encode("hi") == Tokenizer.of(loaded.pretrained).encode("hi") == loaded.encode("hi")
    assert (bare.stop_tokens, loaded.stop_tokens) == (set(), {EOS})
    with pytest.raises(TypeError, match=r"a fast tokenizer of transformers .*got dict"):
        Tokenizer.of({})


@pytest.mark.parametrize("as_chat", [False, True])
@pytest.mark.parametrize("size", [2**22, MAX_CHARACTERS + 1])
def test_little_is_tokenized_of_a_text_far_too_long(make_tokenizer, monkeypatch, as_chat, size):
    tokenizer, seen = make_tokenizer(), []
    encode = type(tokenizer.pretrained)._encode_plus

    def counting(self, text, *arguments, **options):
        seen.append(len(text))
        return encode(self, text, *arguments, **options)

    monkeypatch.setattr(type(tokenizer.pretrained), "_encode_plus", counting)
    with pytest.raises(ValueError, match=r"max_seq_len=1024, got [\d,]+"):
        tokenizer.encode([user("x" * size)] if as_chat else "x" * size, max_seq_len=1024)
    assert sum(seen) <= 2**16


def test_a_long_text_of_few_tokens_is_taken(make_tokenizer):
    spec = tiny.tokenizer_json() | {"pre_tokenizer": {"type": "WhitespaceSplit"}}
    encoded = make_tokenizer(spec).encode("a" + " " * 2**18 + "b", max_seq_len=8)
    assert encoded == ids("<s>", "a", "b")


def test_a_continuation_of_token_ids_gets_no_space(make_tokenizer):
    for context in ids("<s>"), ids("▁", "a"), ids("<0xC3>"):
        assert make_tokenizer().encode_after(context, "b c", 9) == ids("b", "▁", "c")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_an_editor_has_saved_read_like_clean_ones(tmp_path, encoding):
    tiny.write_checkpoint(tmp_path)
    source = (
        "{% for m in messages %}\r\n  {% if m %}\r\n{{ m.content }}é\r\n{% endif %}{% endfor %}"
    )
    (tmp_path / "chat_template.jinja").write_bytes(source.encode(encoding))
    for path in tmp_path.glob("*.json"):
        path.write_bytes(path.read_text().encode(encoding))
    assert rendered(Tokenizer.load(tmp_path), [user("hi")]) == "hié\n"


@pytest.mark.parametrize("place", ["config", "folder"])
def test_tools_choose_the_template_for_them(make_tokenizer, tmp_path, place):
    sources = {"default": SAID + " plain", "tool_use": SAID + " {{ tools[0].function.name }}"}
    if place == "folder":
        (tmp_path / "chat_template.jinja").write_text(sources["default"])
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(sources["tool_use"])
    named = [{"name": name, "template": source} for name, source in sources.items()]
    tokenizer = make_tokenizer(chat_template=named if place == "config" else None)
    assert rendered(tokenizer, [user("hi")]) == "hi plain"
    assert rendered(tokenizer, [user("hi")], tools=TOOLS) == "hi weigh"


@pytest.mark.parametrize(
    ("template_args", "lost"),
    [({"tools": TOOLS}, "tool {'name': 'weigh'}"), ({"documents": [{"text": "a"}]}, "document")],
)
def test_arguments_that_a_template_has_no_place_for_are_refused(
    make_tokenizer, template_args, lost
):
    tokenizer = make_tokenizer(chat_template="{# tools, documents #}" + SAID)
    with pytest.raises(ValueError, match=f"no place for the {lost}"):
        tokenizer.encode([user("hi")], template_args)


def test_a_processors_template_is_the_last_resort(make_tokenizer, tmp_path):
    write_json(tmp_path / "chat_template.json", {"chat_template": "{{ eos_token }}" + SAID})
    assert make_tokenizer(chat_template=None).encode([user("hi")]) == [EOS, *ids("h", "i")]
    assert make_tokenizer().encode([user("hi")])[0] == BOS


def test_the_last_message_can_be_left_open(make_tokenizer):
    messages = [user("hi"), {"role": "assistant", "content": "So"}]
    text = rendered(make_tokenizer(), messages, continue_final_message=True)
    assert text == "<s>user: hi<end>assistant: So"
    with pytest.raises(ValueError, match="rule each other out"):
        rendered(
            make_tokenizer(), messages, continue_final_message=True, add_generation_prompt=True
        )


def test_template_arguments_do_not_change_the_form_of_the_result(make_tokenizer):
    tokenizer = make_tokenizer(chat_template=SAID + " {{ mood }}")
    habits = {"tokenize": False, "return_dict": True, "truncation": True, "max_length": 1}
    assert rendered(tokenizer, [user("hi")], mood="calm", **habits) == "hi calm"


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
def test_a_template_that_fails_says_why(make_tokenizer, source, message):
    with pytest.raises(ValueError, match=message):
        make_tokenizer(chat_template=source).encode([user("hi")])


def test_a_missing_or_broken_tokenizer_is_named(make_tokenizer, tmp_path):
    with pytest.raises(CheckpointError, match=r"has no tokenizer\.json"):
        Tokenizer.load(tmp_path)
    with pytest.raises(CheckpointError, match=f"{tmp_path.name} has no usable tokenizer"):
        make_tokenizer({"model": 3})
    for name in "tokenizer.json", "tokenizer_config.json":
        (tiny.write_tokenizer(tmp_path) / name).write_text("{")
        with pytest.raises(CheckpointError, match=f"{name} is not valid JSON"):
            Tokenizer.load(tmp_path)
    (tmp_path / "chat_template.jinja").write_bytes(codecs.encode("né", "latin-1"))
    with pytest.raises(CheckpointError, match=r"chat_template\.jinja is not UTF-8"):
        Tokenizer.load(tmp_path)


@pytest.mark.parametrize(
    ("config", "generation", "expected"),
    [
        ({"eos_token_id": 7}, {"eos_token_id": [9, 7, 8]}, {7, 8, 9}),
        ({"eos_token_id": None}, {"eos_token_id": 0}, {0}),
        ({"text_config": {"eos_token_id": [5]}}, {}, {5}),
    ],
)
def test_the_stop_tokens_of_both_configs_count(tmp_path, config, generation, expected):
    write_json(tmp_path / "config.json", config)
    write_json(tmp_path / "generation_config.json", generation)
    assert GenerationConfig.load(tmp_path).stop_tokens == expected


def test_a_stop_token_of_the_wrong_type_is_named(tmp_path):
    write_json(tmp_path / "generation_config.json", {"eos_token_id": "2"})
    with pytest.raises(CheckpointError, match=r"generation_config.json: eos_token_id .* got '2'"):
        GenerationConfig.load(tmp_path)


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({}, Sampling(0)),
        ({"do_sample": True, "top_k": None}, Sampling()),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, Sampling(0.6, top_k=20)),
        ({"temperature": 0.6, "repetition_penalty": 1.1}, Sampling(0, repetition_penalty=1.1)),
    ],
)
def test_the_checkpoints_sampling_is_what_it_states(stated, expected):
    assert GenerationConfig(settings=stated).sampling == expected


def test_a_bad_sampling_setting_is_named():
    with pytest.raises(CheckpointError, match=r"generation_config.json: top_p must be between"):
        _ = GenerationConfig(settings={"do_sample": True, "top_p": 95}).sampling


@pytest.mark.hub
def test_smollm2_gets_its_known_ids(smollm2_tokenizer):
    tokenizer = smollm2_tokenizer
    assert tokenizer.stop_tokens == {2}
    assert tokenizer.encode("Water boils at a") == [12615, 36411, 418, 253]
    encoded = tokenizer.encode([{"role": "system", "content": "é"}, user("🙂")])
    assert encoded[:11] == [1, 9690, 198, 2756, 2, 198, 1, 4093, 198, 10813, 38887]
    assert tiny.text_of(tokenizer, encoded) == "system\né\nuser\n🙂\nassistant\n"
