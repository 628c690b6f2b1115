"""Writes deepseek.json: random conversations, and the prompts that DeepSeek's own deepseek-recipe 0.2.0 makes of them.

pip install deepseek-recipe==0.2.0; python tests/server/published/write_deepseek.py [COUNT]
"""

import json
import random
import sys
from copy import deepcopy
from pathlib import Path

TOOLS = [
    {"name": "find", "description": "Finds « it ».", "parameters": {"type": "object", "properties": {"q": {}}}},
    {"name": "wait"},
]
ARGUMENTS = [{}, {"q": "1"}, {"q": 'a "b"\n<c>', "n": 1.5, "all": True, "of": [None, {"é": 2}]}]


def conversation(rng):
    def text():
        return rng.choice(["One.", " two\n", "é & <b>", "", [{"type": "text", "text": each} for each in "ab"]])

    messages = []
    roles = rng.choices(["system", "user", "assistant"], [2, 5, 4], k=rng.randint(0, 5))
    for role in ["user", "latest_reminder"][: rng.choice([1, 1, 1, 2])]:
        roles.insert(rng.randint(0, len(roles)), role)
    for role in roles:
        messages.append({"role": role, "content": "Today." if role == "latest_reminder" else text()})
        if role == "assistant":
            messages[-1] |= rng.choice([{}, {"reasoning_content": "Hm."}])
            ids = [f"c{len(messages)}{n}" for n in range(rng.choice([0, 0, 1, 2]))]
            functions = [{"name": "find", "arguments": json.dumps(rng.choice(ARGUMENTS))} for _ in ids]
            calls = [{"id": id, "type": "function", "function": each} for id, each in zip(ids, functions, strict=True)]
            messages[-1] |= {"tool_calls": calls} if calls else {}
            messages += [{"role": "tool", "tool_call_id": id, "content": text()} for id in rng.sample(ids, len(ids))]
    body = {"messages": messages} | rng.choice(
        [{}, {}, {"tools": [{"type": "function", "function": f} for f in TOOLS]}]
    )
    efforts = [{"reasoning_effort": each} for each in ("none", "minimal", "low", "medium", "high", "xhigh", "max")]
    body |= rng.choice([{}, {"thinking": {"type": "disabled"}}, rng.choice(efforts), rng.choice(efforts)])
    if (
        messages[-1]["role"] == "assistant"
        and messages[-1]["content"]
        and "tool" not in str(body)
        and rng.random() < 0.5
    ):
        body["continue_final_message"] = True
    return body


def cases(count):
    import deepseek_recipe as recipe

    encodings = {
        "deepseek_v4": ("DeepSeek-V4-Pro", recipe.DeepseekV4Encoding()),
        "deepseek_v41": ("DeepSeek-V4.1-Flash", recipe.DeepseekV41Encoding()),
    }
    for seed in range(count):
        case = {"body": conversation(random.Random(seed))}
        for name, (model, encoding) in encodings.items():
            body = deepcopy(case["body"]) | {"model": model}
            if body.get("continue_final_message"):
                body["messages"][-1]["prefix"] = True
            request = recipe.ChatCompletionRequest(body).convert(recipe.ConversionOptions())
            case[name] = encoding.render_conversation(request.conversation).prompt
        yield case


if __name__ == "__main__":
    lines = (json.dumps(case, ensure_ascii=False) for case in cases(int(sys.argv[1]) if sys.argv[1:] else 30))
    Path(__file__).with_name("deepseek.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")
