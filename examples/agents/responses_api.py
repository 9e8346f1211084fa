"""The same agent on OpenAI's Responses API, where the server keeps the conversation."""

import json

from company import EXAMPLES, INSTRUCTIONS, RELATIONS, SCHEMA, Company
from openai import OpenAI

TOOLS = [
    {"type": "function", "name": name, "description": text, "parameters": SCHEMA}
    for name, text in RELATIONS.items()
]


def call_output(call_id, result):
    return {"type": "function_call_output", "call_id": call_id, "output": result}


def opening(question):
    for asked, steps in EXAMPLES.items():
        yield {"role": "user", "content": asked}
        for relation, name, result in steps:
            call = {"call_id": name, "name": relation, "arguments": json.dumps({"name": name})}
            yield {"type": "function_call"} | call
            yield call_output(name, result)
        yield {"role": "assistant", "content": result}
    yield {"role": "user", "content": question}


def agent(task, base_url):
    company, new_items, previous = Company(task), [*opening(task["question"])], None
    with OpenAI(base_url=base_url, api_key="none") as client:
        for _ in range(3):
            response = client.responses.create(
                model="any",
                instructions=INSTRUCTIONS,
                input=new_items,
                tools=TOOLS,
                previous_response_id=previous,
            )
            calls = [item for item in response.output if item.type == "function_call"]
            if not calls:
                return company.reward(response.output_text)
            new_items = [
                call_output(call.call_id, company.look_up(call.name, call.arguments))
                for call in calls
            ]
            previous = response.id
    return company.reward(None)
