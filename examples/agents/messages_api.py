"""The same agent on Anthropic's SDK: pip install anthropic. It is a function, and a command."""

import json
import os
import sys

from anthropic import Anthropic
from company import EXAMPLES, INSTRUCTIONS, RELATIONS, SCHEMA, Company

TOOLS = [
    {"name": name, "description": text, "input_schema": SCHEMA} for name, text in RELATIONS.items()
]


def tool_result(call_id, result):
    return {"type": "tool_result", "tool_use_id": call_id, "content": result}


def opening(question):
    for asked, steps in EXAMPLES.items():
        yield {"role": "user", "content": asked}
        for relation, name, result in steps:
            call = {"type": "tool_use", "id": name, "name": relation, "input": {"name": name}}
            yield {"role": "assistant", "content": [call]}
            yield {"role": "user", "content": [tool_result(name, result)]}
        yield {"role": "assistant", "content": result}
    yield {"role": "user", "content": question}


def agent(task, base_url):
    company, messages = Company(task), [*opening(task["question"])]
    with Anthropic(base_url=base_url, api_key="none") as client:
        for _ in range(3):
            reply = client.messages.create(
                model="any", max_tokens=1024, system=INSTRUCTIONS, messages=messages, tools=TOOLS
            )
            if reply.stop_reason != "tool_use":
                return company.reward(reply.content[0].text)
            results = [
                tool_result(block.id, company.look_up(block.name, json.dumps(block.input)))
                for block in reply.content
                if block.type == "tool_use"
            ]
            messages.append({"role": "assistant", "content": reply.content})
            messages.append({"role": "user", "content": results})
    return company.reward(None)


if __name__ == "__main__":
    print(json.dumps(agent(json.load(sys.stdin), os.environ["ANTHROPIC_BASE_URL"])))
