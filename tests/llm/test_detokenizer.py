"""From tokens to pieces of text: whole characters, broken bytes and stop strings."""

import itertools

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxkv.llm.detokenizer import TextOptions, decode_whole
from jaxkv.llm.tokenizer import Tokenizer
from tests.llm import tiny
from tests.llm.tiny import VOCAB, ids, pieces_of, text_of

BROKEN = "\ufffd"


class ByteLevel:
    """A tokenizer as GPT-2's and Qwen's, whose tokens are the given runs of bytes."""

    def __init__(self, *runs):
        printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
        others = [byte for byte in range(256) if byte not in printable]
        letters = {b: chr(b) for b in printable} | {b: chr(256 + n) for n, b in enumerate(others)}
        self.id = {run: id for id, run in enumerate(dict.fromkeys([b"a", *runs]))}
        vocab = {"".join(map(letters.get, run)): id for run, id in self.id.items()}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
        backend.decoder = tokenizers.decoders.ByteLevel()
        self.tokenizer = Tokenizer(backend)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer.load(tiny.write_tokenizer(tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture(params=["SentencePiece", "byte-level"])
def spell(request, tokenizer):
    """Gives the pieces of some bytes, each of which is a token."""
    if request.param == "SentencePiece":
        return lambda data, **more: pieces_of(
            tokenizer, ids(*(f"<0x{b:02X}>" for b in data)), **more
        )
    other = ByteLevel(*(bytes([byte]) for byte in range(256)))
    return lambda data, **more: pieces_of(
        other.tokenizer, [other.id[bytes([b])] for b in data], **more
    )


def test_pieces_hold_whole_characters(spell):
    assert [piece for piece in spell("é 日🙂x".encode()) if piece] == list("é 日🙂x")


@pytest.mark.parametrize("character", "é日한🙂\u0800\U0010ffff")
def test_only_a_character_that_a_limit_cuts_short_is_left_out(spell, character):
    for size in range(1, len(character.encode())):
        data = b"x" + character.encode()[:size]
        assert "".join(spell(data, is_cut=True)) == "x"
        assert "".join(spell(data)).startswith("x" + BROKEN)
    assert "".join(spell(b"x\xff", is_cut=True)) == "x" + BROKEN


@pytest.mark.parametrize("is_cut", [False, True])
@pytest.mark.parametrize("count", [1, 2, 3, 10])
def test_the_replacement_character_is_text_like_any_other(spell, count, is_cut):
    assert "".join(spell(BROKEN.encode() * count, is_cut=is_cut)) == BROKEN * count


@pytest.mark.parametrize("byte", [b"\xff", b"\x80", b"\xe6"])
def test_broken_bytes_neither_stall_nor_vanish(spell, byte):
    pieces = spell("é".encode() + byte * 100)
    assert "".join(pieces) == "é" + BROKEN * 100
    assert max(len(list(run)) for piece, run in itertools.groupby(pieces) if not piece) < 8


def test_a_bad_byte_or_an_unknown_id_loses_no_other_text(tokenizer):
    tokens = [*ids("<0xC3>", "<0xA9>", "<0xFF>", "h"), len(VOCAB) + 5, *ids("<end>", "i")]
    assert text_of(tokenizer, tokens) == f"é{BROKEN}hi"


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from([b"\xff", b"\x9f", *map(str.encode, "xé日🙂")])), st.integers(1, 5))
def test_tokens_that_span_characters_give_what_their_bytes_spell(parts, size):
    data = b"x" + b"".join(parts)
    runs = [data[i : i + size] for i in range(0, len(data), size)]
    other = ByteLevel(*runs)
    assert text_of(other.tokenizer, map(other.id.get, runs)) == data.decode(errors="replace")


_SOME = *ids("▁", "h", "<end>", "<0x20>", "<0xE6>", "<0x97>", "<0xFF>"), len(VOCAB)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(_SOME)), st.booleans(), st.booleans(), st.booleans())
def test_a_sample_decoded_whole_is_the_sum_of_its_pieces(tokenizer, tokens, is_cut, goes_on, skips):
    whole = decode_whole(tokenizer, TextOptions(goes_on, skips), tokens, is_cut)
    assert whole == text_of(tokenizer, tokens, is_cut, goes_on, skip_special_tokens=skips)


def test_a_space_may_belong_to_the_token_before():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b</w>": 1}, []))
    backend.decoder = tokenizers.decoders.BPEDecoder()
    assert text_of(Tokenizer(backend), [0, 1, 1, 0, 0]) == "ab b aa"


def test_a_long_run_of_tokens_that_all_end_inside_a_character_is_kept_whole():
    data = ("日" * 40).encode()
    runs = [data[:1], *(data[i : i + 3] for i in range(1, len(data), 3))]
    other = ByteLevel(*runs)
    assert text_of(other.tokenizer, map(other.id.get, runs)) == "日" * 40


def test_a_continuation_keeps_its_leading_space(tokenizer):
    assert text_of(tokenizer, ids("▁", "h", "i")) == " hi"
    assert text_of(tokenizer, ids("▁", "h", "i"), continues=False) == "hi"


def test_special_tokens_can_be_kept(tokenizer):
    tokens = ids("a", "<end>", "▁", "b")
    assert text_of(tokenizer, tokens) == "a b"
    assert text_of(tokenizer, tokens, skip_special_tokens=False) == "a<end> b"


@pytest.mark.parametrize("skip", [True, False])
def test_a_special_token_is_a_stop_string_whether_or_not_it_is_shown(tokenizer, skip):
    options = {"stop": ["<end>", "ab"], "skip_special_tokens": skip}
    assert text_of(tokenizer, ids("c", "a", "<end>", "b"), **options) == "ca"


def test_text_is_held_back_only_while_it_may_start_a_stop_string(tokenizer):
    pieces = pieces_of(tokenizer, ids(*"xabxaab"), stop=["abc"])
    assert pieces == ["x", "", "", "abx", "", "a", "", "ab"]


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.text("xy", min_size=1, max_size=3), max_size=8),
    st.lists(st.text("xy", min_size=1, max_size=4), min_size=1, max_size=3),
    st.integers(0, 3),
)
def test_a_text_ends_before_its_first_stop_string_past_min_tokens(tokens, stop, min_tokens):
    other, expected = ByteLevel(*map(str.encode, tokens)), ""
    for count, token in enumerate(tokens, 1):
        old, expected = len(expected), expected + token
        places = itertools.product(range(len(expected)), stop)
        starts = [i for i, s in places if expected.startswith(s, i) and i + len(s) > old]
        if starts and count > min_tokens:
            expected = expected[: min(starts)]
            break
    given = [other.id[token.encode()] for token in tokens]
    assert text_of(other.tokenizer, given, stop=stop, min_tokens=min_tokens) == expected
