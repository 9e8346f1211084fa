"""An agent on the plain `openai` client. It is a function, and also a command."""

import asyncio
import json
import os
import sys

from company import EXAMPLES, INSTRUCTIONS, RELATIONS, SCHEMA, Company
from openai import AsyncOpenAI

TOOLS = [
    {"type": "function", "function": {"name": name, "description": text, "parameters": SCHEMA}}
    for name, text in RELATIONS.items()
]


def opening(question):
    yield {"role": "system", "content": INSTRUCTIONS}
    for asked, steps in EXAMPLES.items():
        yield {"role": "user", "content": asked}
        for relation, name, result in steps:
            function = {"name": relation, "arguments": json.dumps({"name": name})}
            call = {"id": name, "type": "function", "function": function}
            yield {"role": "assistant", "tool_calls": [call]}
            yield {"role": "tool", "tool_call_id": name, "content": result}
        yield {"role": "assistant", "content": result}
    yield {"role": "user", "content": question}


async def agent(task, base_url):
    company, messages = Company(task), [*opening(task["question"])]
    async with AsyncOpenAI(base_url=base_url, api_key="none") as client:
        for _ in range(3):
            reply = await client.chat.completions.create(
                model="any", messages=messages, tools=TOOLS
            )
            messages.append(said := reply.choices[0].message)
            if not said.tool_calls:
                return company.reward(said.content)
            for call in said.tool_calls:
                result = company.look_up(call.function.name, call.function.arguments)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return company.reward(None)


if __name__ == "__main__":
    print(json.dumps(asyncio.run(agent(json.load(sys.stdin), os.environ["OPENAI_BASE_URL"]))))
