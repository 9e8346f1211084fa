"""The same agent on the OpenAI Agents SDK: pip install openai-agents"""

import json

from agents import (
    Agent,
    FunctionTool,
    MaxTurnsExceeded,
    ModelBehaviorError,
    OpenAIChatCompletionsModel,
    RunConfig,
    Runner,
)
from company import EXAMPLES, INSTRUCTIONS, RELATIONS, SCHEMA, Company
from openai import AsyncOpenAI


def opening(question):
    for asked, steps in EXAMPLES.items():
        yield {"role": "user", "content": asked}
        for relation, name, result in steps:
            arguments = json.dumps({"name": name})
            yield {
                "type": "function_call",
                "call_id": name,
                "name": relation,
                "arguments": arguments,
            }
            yield {"type": "function_call_output", "call_id": name, "output": result}
        yield {"role": "assistant", "content": result}
    yield {"role": "user", "content": question}


async def agent(task, base_url):
    company = Company(task)

    async def look_up(context, arguments):
        return company.look_up(context.tool_name, arguments)

    async with AsyncOpenAI(base_url=base_url, api_key="none") as client:
        clerk = Agent(
            name="Clerk",
            instructions=INSTRUCTIONS,
            model=OpenAIChatCompletionsModel("any", client),
            tools=[FunctionTool(name, text, SCHEMA, look_up) for name, text in RELATIONS.items()],
        )
        try:
            result = await Runner.run(
                clerk,
                [*opening(task["question"])],
                max_turns=3,
                run_config=RunConfig(tracing_disabled=True),
            )
        except (MaxTurnsExceeded, ModelBehaviorError):  # the model's doing, so it must be scored
            return company.reward(None)
    return company.reward(result.final_output)
