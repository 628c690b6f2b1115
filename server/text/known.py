"""Syntaxes by vLLM's names for them: for a flag to choose, and for templates that do not show theirs."""

from dataclasses import replace

from spillgate.server.text.syntax import ID, KEY, NAME, NUMBER, TYPE, CallSyntax, Literals, Markers, Syntax, Tags


def _objects(opening: str, closing: str = "", key: str = "arguments", separator: str = "") -> CallSyntax:
    head = f'{opening}{{"name": "{NAME}", "{key}": '
    return CallSyntax(head=head, tail=f"}}{closing}", separator=separator)


def _list(opening: str, closing: str = "") -> CallSyntax:
    return replace(_objects("", separator=", "), opening=f"{opening}[", closing=f"]{closing}")


def _python(opening: str, closing: str, separator: str = ", ") -> CallSyntax:
    keywords = Literals(brackets="()", assignment="=", has_bare_keys=True)
    return CallSyntax(opening=opening, head=NAME, arguments=keywords, separator=separator, closing=closing)


def _dsml(calls: str, space: str = "") -> CallSyntax:
    calls, invoke, parameter = (f"\uff5cDSML\uff5c{space}{word}" for word in (calls, "invoke", "parameter"))
    labels = ("string", "true"), *((kind, "false") for kind in ("number", "boolean", "array", "object", "null"))
    tags = Tags(head=f'\n<{parameter} name="{KEY}" string="{TYPE}">', tail=f"</{parameter}>", labels=labels)
    tags = replace(tags, blank="\n" if space else "")
    head, tail = f'\n<{invoke} name="{NAME}">', f"\n</{invoke}>"
    return CallSyntax(opening=f"<{calls}>", head=head, arguments=tags, tail=tail, closing=f"\n</{calls}>")


HERMES = _objects("<tool_call>\n", "\n</tool_call>", separator="\n")
THINK_TAGS = Markers("<think>", "</think>")
# Llama puts these around calls at times, though its templates do not.
STRAY_OPENINGS, STRAY_CLOSING = "<|python_tag|><|python_start|>", "<|python_end|>"
AFTER_MISTRALS_NAME = f"[CALL_ID]{ID}[ARGS]"
_NEXT_MESSAGE = "<|end|><|start|>assistant"
# gpt-oss's template shows another header than the model writes. A call is a message of its own, and ends the reply.
HARMONY = Syntax(
    thinking=Markers("<|channel|>analysis<|message|>", _NEXT_MESSAGE),
    answer=Markers("<|channel|>final<|message|>", _NEXT_MESSAGE),
    calls=CallSyntax(head=f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>"),
)

_CALLS = {
    "qwen3_coder qwen3_xml step3p5": CallSyntax(
        head=f"<tool_call>\n<function={NAME}>",
        arguments=Tags(head=f"\n<parameter={KEY}>\n", tail="\n</parameter>"),
        tail="\n</function>\n</tool_call>",
        separator="\n",
    ),
    "glm45 glm47": CallSyntax(
        head=f"<tool_call>{NAME}",
        arguments=Tags(head=f"<arg_key>{KEY}</arg_key><arg_value>", tail="</arg_value>"),
        tail="</tool_call>",
    ),
    "minimax_m2": CallSyntax(
        opening="<minimax:tool_call>",
        head=f'\n<invoke name="{NAME}">',
        arguments=Tags(head=f'\n<parameter name="{KEY}">', tail="</parameter>"),
        tail="\n</invoke>",
        closing="\n</minimax:tool_call>",
    ),
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "deepseek_v41": _dsml("calls", " "),
    "kimi_k2": CallSyntax(
        opening="<|tool_calls_section_begin|>",
        head=f"<|tool_call_begin|>functions.{NAME}:{NUMBER}<|tool_call_argument_begin|>",
        tail="<|tool_call_end|>",
        closing="<|tool_calls_section_end|>",
    ),
    "hermes qwen3_json granite4 ernie45": HERMES,
    "llama3_json llama4_json": _objects("", key="parameters", separator="; "),
    "mistral": _list("[TOOL_CALLS]"),
    "granite": _list("<|tool_call|>"),
    "granite-20b-fc": _objects("<function_call> "),
    "hunyuan_a13b jamba": _list("<tool_calls>", "</tool_calls>"),
    "internlm": _objects("<|action_start|><|plugin|>\n", "<|action_end|>", key="parameters"),
    "phi4_mini_json": _list("functools"),
    "xlam": _list(""),
    "pythonic llama4_pythonic": _python("[", "]"),
    "lfm2": _python("<|tool_call_start|>[", "]<|tool_call_end|>"),
    "olmo3": _python("<function_calls>", "</function_calls>", "\n"),
}
_THOUGHTS = {
    "qwen3 glm45 glm47 kimi_k2 minimax_m2 olmo3 step3 step3p5": THINK_TAGS,
    "deepseek_r1 deepseek_v3 deepseek_v4 deepseek_v41": THINK_TAGS,
    "mistral": Markers("[THINK]", "[/THINK]"),
    "seed_oss": Markers("<seed:think>", "</seed:think>"),
    "gemma4": Markers("<|channel>thought", "<channel|>"),
    "cohere_command3 cohere_command4": Markers("<|START_THINKING|>", "<|END_THINKING|>"),
    "granite": Markers("Here is my thought process:", "Here is my response:"),
}
CALLS = {name: syntax for names, syntax in _CALLS.items() for name in names.split()}
THOUGHTS = {name: markers for names, markers in _THOUGHTS.items() for name in names.split()}
ALWAYS_THINKING = "deepseek_r1", "minimax_m2", "step3"  # whose replies start inside a thought, whatever the prompt

# What in a template or a vocabulary gives the calls away, in the order in which it is looked for.
HINTS = {
    "<|tool_call_start|>": "lfm2",
    "<|tool_list_start|>": "lfm2",
    "<|action_start|>": "internlm",
    "<function_calls>": "olmo3",
    "<|tool_call|>": "granite",
    "functools[": "phi4_mini_json",
    "[TOOL_CALLS]": "mistral",
    "<arg_key>": "glm45",
    "<function=": "qwen3_coder",
    "<tool_call>": "hermes",
    "<|start_header_id|>": "llama3_json",
}
