"""Messages as clients and data sets write them, through templates that expect other forms."""

import copy
import datetime
import json
from types import SimpleNamespace

import numpy as np
import pytest

from tests.llm.tiny import user

STRINGS = {
    "skips lists": "{% if m.content is string %}{{ m.content }}{% endif %}",
    "prints lists": "{{ m.content }}",
    "dumps lists": "{{ m.content if m.content is string else m.content | tojson }}",
    "fails on lists": "{{ '' + m.content }}",
    "takes one part": "{{ m.content if m.content is string else m.content[0].text }}",
}
PARTS = "{% for part in m.content %}[{{ part.text }}]{% endfor %}"
EITHER = "{% if m.content is string %}{{ m.content }}{% else %}" + PARTS + "{% endif %}"


def text(*texts, type="text"):
    return [{"type": type, "text": each} for each in texts]


def calling(arguments):
    call = {"id": None, "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


@pytest.fixture
def show(make_tokenizer):
    def show(body, *messages):
        tokenizer = make_tokenizer(chat_template="{% for m in messages %}" + body + "{% endfor %}")
        before = copy.deepcopy(messages)
        ids = tokenizer.encode(messages)
        assert messages == before
        return tokenizer.decode(ids)

    return show


@pytest.mark.parametrize("body", STRINGS.values(), ids=STRINGS)
def test_parts_are_joined_for_a_template_that_takes_strings(show, body):
    assert show(body, user(text("one", "two"))) == "one\ntwo"


def test_a_string_becomes_a_part_for_a_template_that_takes_parts(show):
    assert show(PARTS, user("one")) == "[one]"


def test_a_template_that_takes_either_form_gets_what_was_given(show):
    assert show(EITHER, user("one"), user(text("two", "three"))) == "one[two][three]"


def test_each_role_gets_its_own_form(show):
    body = "{% if m.role == 'user' %}" + EITHER + "{% else %}{{ m.content }}{% endif %}"
    system = {"role": "system", "content": text("a", "b")}
    assert show(body, system, user(text("c", "d"))) == "a\nb[c][d]"


def test_parts_may_be_spelled_as_other_clients_do(show):
    parts = [*text("a", type="input_text"), {"type": "text", "text": "b", "image": None}, "c"]
    assert show(EITHER, user(parts)) == "[a][b][c]"


def test_null_fields_and_empty_calls_are_left_out(show):
    reply = {"role": "assistant", "content": "yes", "name": None, "function_call": None}
    messages = [reply | {"tool_calls": calls} for calls in (None, [])]
    assert show("{{ m | list | join(' ') }} {{ m.content }};", *messages) == "role content yes;" * 2
    assert show("[{{ m.content }}]", reply | {"content": None}) == "[]"


@pytest.mark.parametrize("given", ['{"to":"é"}', {"to": "é"}])
@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        ("{{ a | tojson }}", '{"to":"é"}'),
        ("{% for key, value in a.items() %}{{ key }}={{ value }}{% endfor %}", "to=é"),
        ("{{ '' + a }}", '{"to":"é"}'),
        ("{{ a }}", '{"to":"é"}'),
    ],
)
def test_a_tools_arguments_come_in_the_form_that_the_template_takes(show, given, shown, expected):
    calls = "{% for c in m.tool_calls %}{% set a = c.function.arguments %}" + shown + "{% endfor %}"
    assert show("{{ '' + m.content }}" + calls, calling(given)).replace(" ", "") == expected


@pytest.mark.parametrize(("given", "expected"), [("", "{}"), ("{oops", '"{oops"')])
def test_arguments_that_are_no_json_are_not_lost(show, given, expected):
    body = "{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}"
    assert show(body, calling(given)) == expected


def test_older_and_newer_spellings_of_openai(show):
    body = (
        "{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %};"
    )
    developer = {"role": "developer", "content": "a"}
    older = {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}
    assert show(body, developer, older) == "system:a;assistant:f;"
    assert show("{# developer #}" + body, developer) == "developer:a;"
    system, result = ({"role": role, "content": "b"} for role in ("system", "function"))
    assert show(body, system, developer, result) == "system:b\na;tool:b;"


def test_a_template_that_shows_calls_only_without_content_gets_none(show):
    calls = "{% for c in m.tool_calls %}{{ '' + c.function.arguments }}{% endfor %}"
    body = "{% if m.content is none %}" + calls + "{% else %}{{ m.content }}{% endif %}"
    assert show(body, user("go"), calling({"to": 1})) == 'go{"to": 1}'


def test_json_text_is_not_put_inside_a_templates_own_notation(show):
    own = "{% for key in a %}{{ key }}={{ a[key] }}{% endfor %}"
    body = (
        "{% for c in m.tool_calls %}{% set a = c.function.arguments %}"
        "f({% if a is mapping %}" + own + "{% else %}{{ a }}{% endif %}){% endfor %}"
    )
    assert show(body, calling('{"to": "é"}')) == "f(to=é)"


def test_json_text_stays_as_the_model_wrote_it_where_it_is_the_templates_notation(show):
    shown = "{{ a if a is string else a | tojson }}"
    body = "{% for c in m.tool_calls %}{% set a = c.function.arguments %}" + shown + "{% endfor %}"
    assert show(body, calling('{"to":1.50}')) == '{"to":1.50}'


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize("otherwise", ["", "{{ raise_exception('not here') }}"])
def test_instructions_are_joined_for_a_template_that_takes_only_one(show, role, otherwise):
    body = (
        "{% if loop.first or m.role not in ['system', 'developer'] %}{{ m.role }}:{{ m.content }};"
        "{% else %}" + otherwise + "{% endif %}"
    )
    first, second = {"role": "system", "content": "a"}, {"role": role, "content": text("b")}
    assert show(body, first, second, user("c")) == "system:a\nb;user:c;"
    assert show("{{ m.role }};{{ m.content }};", first, first) == "system;a;system;a;"
    with pytest.raises(ValueError, match=f"not here|no place for the {role} message 'b'"):
        show(body, first, user("c"), second)


def test_text_beside_a_call_is_a_message_of_its_own_if_it_must_be(show):
    calls = "{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}"
    either = "[{% if m.tool_calls %}" + calls + "{% else %}{{ m.content }}{% endif %}]"
    message = calling({"to": 1}) | {"content": "wait"}
    assert show(either, message) == '[wait][{"to": 1}]'
    assert show("[{{ m.content }}" + calls + "]", message) == '[wait{"to": 1}]'


def test_a_result_is_json_text_for_a_template_that_takes_only_lists(show):
    body = "{% if m.content is not mapping %}{{ m.content | tojson if m.content is not string "
    assert show(body + "else m.content }}{% endif %}", {"role": "tool", "content": {"a": 1}}) == (
        '{"a": 1}'
    )


FIRST_CALL = "{% for c in (m.tool_calls or [])[:1] %}{{ c.function | tojson }}{% endfor %}"
NAMES = "{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}"


def calling_twice(arguments):
    return calling({}) | {
        "tool_calls": calling({})["tool_calls"] + calling(arguments)["tool_calls"]
    }


@pytest.mark.parametrize(
    ("body", "messages", "lost"),
    [
        ("{{ m.content }}", [calling({})], "the call of 'f'"),
        (NAMES, [calling({"to": 1})], "the call of 'f' with {'to': 1}"),
        (FIRST_CALL, [calling_twice({"to": "b"})], "the call of 'f' with {'to': 'b'}"),
        (FIRST_CALL, [calling_twice({})], "the call of 'f'"),
        ("{{ m.content if m.role == 'user' }}", [{"role": "User", "content": "a"}], "the User"),
        ("{{ m.content if loop.last }}", [user("a"), user("a")], "the user message 'a'"),
        ("{{ m.content if m.role != 'tool' }}", [{"role": "tool", "content": 4}], "the tool mes"),
        (PARTS, [user([{"type": "tool_result", "content": "a"}])], "a user message's part"),
        ("{{ m.content }}", [user("a") | {"name": name} for name in "AB"], 'a message\'s "name"'),
        ("{{ m.content }}", [user("a") | {"functions": "f()"}], 'a message\'s "functions"'),
    ],
)
def test_what_a_template_leaves_out_is_refused_by_name(show, body, messages, lost):
    with pytest.raises(ValueError, match=f"the chat template has no place for {lost}"):
        show(body, *messages)


def test_a_template_may_drop_thoughts_and_a_lone_speakers_name(show):
    def reply(content, **fields):
        return {"role": "assistant", "content": content, "name": "Bo", **fields}

    body = "{{ m.content.split('</think>')[-1].split('<think>')[0] }};"
    replies = reply("<think>hm</think>a"), reply("b", reasoning_content="hm"), reply("<think>h")
    assert show(body, *replies) == "a;b;;"
    assert show(PARTS, reply([*text("a"), {"type": "thinking", "thinking": "hm"}])) == "[a][]"


def test_no_field_of_openais_hides_another(show):
    older = {"role": "assistant", "function_call": {"name": "f"}, "tool_calls": []}
    assert show(NAMES, older) == "f"
    assert show("{{ m.content }}", {"role": "assistant", "content": "", "refusal": "no"}) == "no"


def test_values_that_are_no_json_are_spelled_out(show):
    result = {"role": "tool", "content": {"at": datetime.date(2020, 1, 2), "x": np.ones(1, int)}}
    assert show("{{ m.content }}", result) == '{"at": "2020-01-02", "x": [1]}'


def nested(depth, width=1):
    value = ["a"]
    for _ in range(depth):
        value = [value] * width
    return value


@pytest.mark.parametrize(
    ("depth", "width", "limit"), [(10**5, 1, "nested at most 64 deep"), (50, 2, "1,048,576 values")]
)
def test_a_message_without_bounds_is_refused(make_tokenizer, depth, width, limit):
    tokenizer, value = make_tokenizer(), nested(depth, width)
    with pytest.raises(ValueError, match=f"a conversation must .*{limit}"):
        tokenizer.encode([{"role": "tool", "content": value}])
    with pytest.raises(ValueError, match=f"template_args must .*{limit}"):
        tokenizer.encode([user("hi")], {"tools": value})


@pytest.mark.parametrize("body", STRINGS.values(), ids=STRINGS)
@pytest.mark.parametrize("data", [["a", "b"], [{"type": "profile"}], {"type": "text"}, [], 0])
def test_a_tools_result_may_be_any_json(show, body, data):
    assert json.loads(show(body, {"role": "tool", "content": data})) == data
    assert show(body, {"role": "tool", "content": text("a", "b")}) == "a\nb"


def test_a_call_that_fails_teaches_nothing_about_the_template(make_tokenizer):
    tokenizer = make_tokenizer(chat_template="{% for m in messages %}" + PARTS + "{% endfor %}")
    with pytest.raises(ValueError, match="refused"):
        tokenizer.encode([user("hi")], {"tools": [5]})
    assert tokenizer.decode(tokenizer.encode([user("hi")])) == "[hi]"


def test_a_clients_own_object_is_a_message(make_tokenizer):
    reply, tokenizer = {"role": "assistant", "content": "so"}, make_tokenizer()
    given = SimpleNamespace(model_dump=lambda: reply | {"tool_calls": None})
    assert tokenizer.encode([given]) == tokenizer.encode([reply])


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (user([{"type": "image_url", "image_url": {}}]), "must be text, .*got .*image_url"),
        (user([{"type": "text"}]), "must be text"),
        (user([3]), "must be text"),
        (user([{"type": "thinking", "thinking": "hm"}]), "must be text, .*got .*thinking"),
        (user("see") | {"images": ["cat.png"]}, 'must be text, got one with "images"'),
        ({"role": "tool", "content": [object()]}, "must hold JSON values, got <object"),
        (user(3), "a message must be like"),
        (user(None), "a message must be like"),
        ({"role": "user", "text": "hi"}, "a message must be like"),
        ({"content": "hi"}, "a message must be like"),
        ({"role": "assistant", "tool_calls": "f"}, "tool_calls must be a list"),
    ],
)
def test_what_cannot_reach_the_model_is_refused(show, message, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        show("{{ m.content }}", message)
