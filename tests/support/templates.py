"""A small chat template for each way in which published ones write calls and thoughts, and what a model would reply."""

import json

from spillgate.server.config import ServerConfig
from spillgate.server.text.parser import ReplyParser, merged
from spillgate.server.text.prompter import Prompter
from spillgate.server.text.template import ChatTemplate

END = "<|end|>"


def template(calls, thought=("<think>\n", "\n</think>\n\n"), answer=("", ""), opens="", before=""):
    """`calls` writes m.tool_calls, where c stands for a call's function and a for its arguments."""
    calls = calls.replace(
        "{calls}", "{% for call in m.tool_calls %}{% set c = call.function %}{% set a = c.arguments %}"
    )
    calls = calls.replace("{each}", "{% for k, v in a.items() %}").replace("{end}", "{% endfor %}")
    calls = calls.replace("{bare}", "{{ v if v is string else v | tojson }}").replace("\n", '{{ "\\n" }}')
    (opening, closing), (start, end) = (map(json.dumps, pair) for pair in (thought, answer))
    return (
        f"{before}{{{{ tools | tojson if tools }}}}{{% for m in messages %}}<|turn|>{{{{ m.role }}}}:"
        f"{{% if m.reasoning_content %}}{{{{ {opening} + m.reasoning_content + {closing} }}}}{{% endif %}}"
        f"{{% if m.role != 'assistant' %}}{{{{ m.content }}}}"
        f"{{% elif m.content %}}{{{{ {start} + m.content + {end} }}}}{{% endif %}}"
        f"{{% if m.tool_calls %}}{calls}{{% endif %}}{END}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|turn|>assistant:{{{{ {json.dumps(opens)} }}}}{{% endif %}}"
    )


def between(text):
    return f"{{% if not loop.last %}}{text}{{% endif %}}"


OBJECT = '{"name": "{{ c.name }}", "arguments": {{ a | tojson }}}'
OWN_QUOTES = (
    '{% macro own(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, e in v | dictsort %}{{ k }}:{{ own(e) }}" + between(",") + "{% endfor %}}"
    "{% elif v is sequence %}[{% for e in v %}{{ own(e) }}" + between(",") + "{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
NESTED = (
    "{% macro own(v) %}{% if v is mapping %}{% for k, e in v.items() %}"
    "]x[<{{ k }}>{{ own(e) }}]x[</{{ k }}>{% endfor %}"
    "{% elif v is string %}{{ v }}{% elif v is sequence %}{% for e in v %}]x[<item>{{ own(e) }}]x[</item>{% endfor %}"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
TEMPLATES = {
    "objects": template("{calls}<tool_call>\n" + OBJECT + "\n</tool_call>" + between("\n") + "{end}"),
    "a bare object": template("{calls}" + OBJECT.replace("arguments", "parameters") + between("; ") + "{end}"),
    "a list": template(
        '<|act|>[{calls}{"id": "{{ loop.index0 }}", "tool": "{{ c.name }}", "input": {{ a | tojson }}}'
        + between(",\n")
        + "{end}]<|/act|>",
        thought=("<|plan|>", "<|/plan|>"),
        answer=("<|say|>", "<|/say|>"),
        opens="<|plan|>",
    ),
    "the name last": template("{calls}<call>{{ c | tojson(sort_keys=True) }}</call>{end}"),
    "the name as a key": template(
        '<|act|>[{calls}{"{{ c.name }}": {{ a | tojson }}}' + between(", ") + "{end}]<|/act|>"
    ),
    "a name and an id": template("{calls}[TOOL_CALLS]{{ c.name }}[CALL_ID]{{ call.id }}[ARGS]{{ a | tojson }}{end}"),
    "only an id": template("<|calls|>{calls}<|call|>{{ call.id }}<|args|>{{ a | tojson }}<|/call|>{end}<|/calls|>"),
    "text in a fence": template("{calls}<|call|>function<|sep|>{{ c.name }}\n```json\n{{ a + '' }}\n```<|/call|>{end}"),
    "parameters": template(
        "{calls}<tool_call>\n<function={{ c.name }}>\n{each}<parameter={{ k }}>\n{bare}\n</parameter>\n{end}"
        "</function>\n</tool_call>" + between("\n") + "{end}",
        opens="<think>\n",
    ),
    "keys and values": template(
        "{calls}<tool_call>{{ c.name }}"
        "{each}<arg_key>{{ k }}</arg_key><arg_value>{bare}</arg_value>{end}</tool_call>{end}"
    ),
    "labelled": template(
        '<calls>\n{calls}<invoke name="{{ c.name }}">\n{each}<arg name="{{ k }}" string="{{ (v is string) | tojson }}">'
        "{bare}</arg>\n{end}</invoke>\n{end}</calls>",
        thought=("", "[ANSWER]"),
        opens="I think:",
    ),
    "keys as tags": template("{calls}<do><tool>{{ c.name }}</tool>{each}<{{ k }}>{bare}</{{ k }}>{end}</do>{end}"),
    "quoted in tags": template("{calls}<do={{ c.name }}>{each}<a={{ k }}>{{ v | tojson }}</a>{end}</do>{end}"),
    "nested tags": template('{calls}<do name="{{ c.name }}">{{ own(a) }}</do>{end}', before=NESTED),
    "python": template(
        "<|py|>[{calls}{{ c.name }}({each}{{ k }}={{ ([v] | string)[1:-1] }}"
        + between(", ")
        + "{end})"
        + between(", ")
        + "{end}]<|/py|>"
    ),
    "own quotes": template(
        "{calls}<|call>call:{{ c.name }}{{ own(a) }}<call|>{end}",
        thought=("<|channel>thought\n", "\n<channel|>"),
        before=OWN_QUOTES,
    ),
}

PLACE = {
    "type": "object",
    "properties": {"lat": {"type": "number"}},
    "required": ["lat"],
    "additionalProperties": False,
}
PARAMETERS = {
    "write": {
        "type": "object",
        "properties": {
            "count": {"type": "integer", "description": "How many."},
            "force": {"type": "boolean", "description": "Or not."},
            "place": PLACE | {"description": "Where."},
            "tags": {"type": "array", "items": {"type": "string"}, "description": "Any."},
            "text": {"type": "string", "description": "What."},
        },
        "required": ["text"],
        "additionalProperties": False,
    },
    "write_all": {"type": "object", "properties": {}, "required": [], "additionalProperties": False},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Writes.", "parameters": schema}}
    for name, schema in PARAMETERS.items()
]
TEXTS = ["7", "true", "", "é <b> [c] {d}", "one\n  two", 'it\'s "so", a\\b', "[1]"]


def prompter_of(source, tokenizer, **flags):
    config = ServerConfig(model="m", **flags)
    return Prompter(ChatTemplate(source, {"bos_token": "", "eos_token": END}), tokenizer, config, ())


def random_calls(rng, most=3):
    def arguments():
        optional = {
            "count": rng.randint(-9, 99),
            "force": rng.random() < 0.5,
            "place": {"lat": 1.5},
            "tags": ["a", "1"],
        }
        return {key: value for key, value in optional.items() if rng.random() < 0.5} | {"text": rng.choice(TEXTS)}

    return [rng.choice([("write", arguments())] * 3 + [("write_all", {})]) for _ in range(rng.randint(1, most))]


def parse(syntax, pieces, **ending):
    parser = ReplyParser(syntax)
    found = [*(each for piece in pieces for each in parser.push(piece)), *parser.push("", is_last=True, **ending)]
    assert "".join(source for source, _ in found) == "".join(pieces)
    return merged(part for _, part in found if part)


def calls_in(parts):
    names = [place for place, part in enumerate(parts) if part.kind == "call"]
    return [(parts[place].text, json.loads(parts[place + 1].text)) for place in names]
