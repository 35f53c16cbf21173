"""A template cannot take the time or the memory of the program that uses it."""

import concurrent.futures
import sys

import pytest

from jaxkv.llm import sandbox
from jaxkv.llm.chat_template import SANDBOX
from tests.llm.tiny import user

LOOP = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"


def echo(text):
    return SANDBOX.render("{{ messages[0].content }}", [user(text)], {})


@pytest.mark.parametrize("source", [LOOP, "{{ 9 ** (9 ** 9) }}"])
def test_a_template_that_does_not_end_is_stopped_from_any_thread(
    make_tokenizer, monkeypatch, source
):
    tokenizer = make_tokenizer(chat_template=source)
    with monkeypatch.context() as patch, concurrent.futures.ThreadPoolExecutor() as threads:
        patch.setattr(sandbox, "MAX_SECONDS", 0.5)
        with pytest.raises(ValueError, match=r"must end within 0\.5 seconds"):
            threads.submit(tokenizer.encode, [user("hi")]).result()
    assert echo("again") == "again"


def test_a_templates_output_is_bounded(make_tokenizer):
    with pytest.raises(ValueError, match="must write at most 33,554,432 characters"):
        make_tokenizer(chat_template="{{ 'ab' * 2**25 }}").encode([user("hi")])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
@pytest.mark.parametrize("source", ["{{ 'a' * 10**10 }}", "{{ 'a'.ljust(10**11) }}"])
def test_a_templates_memory_is_bounded(make_tokenizer, source):
    with pytest.raises(ValueError, match="must use at most 2 GiB"):
        make_tokenizer(chat_template=source).encode([user("hi")])
    assert echo("again") == "again"


def test_each_thread_gets_its_own_answer():
    texts = [str(number) * 10**4 for number in range(64)]
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        assert list(threads.map(echo, texts)) == texts


def test_an_interrupt_or_a_killed_process_spoils_no_later_call(monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SANDBOX.start().stdout, "readline", interrupt)
        echo("unread")
    assert echo("second") == "second"
    process = SANDBOX.start()
    process.kill()
    process.wait()
    assert echo("third") == "third"
