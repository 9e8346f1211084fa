"""A call syntax of one's own: --set chat.syntax=examples/own_syntax.py:ActionLines"""

import json
import re

from forkgym import ToolCall
from forkgym.core import Found


class ActionLines:
    """A call is a line such as: ACTION search {"query": "Oslo"}"""

    name = "action_lines"

    def find(self, text, start, tools):
        line = re.compile(r"^ACTION (\w+) (.*)$", re.MULTILINE).search(text, start)
        if line is None:
            return None
        # `read` parses the JSON. A broken call keeps its error, which the model is then shown.
        call = ToolCall.read(line[1], line[2], text=line[0])
        return Found(line.start(), line.end(), [call])

    def write(self, call):
        return f"ACTION {call.name} {json.dumps(call.arguments)}"

    def describe(self, tools):
        schemas = [json.dumps(tool["function"]) for tool in tools]
        return "\n".join(["Tools:", *schemas, 'To use one, write: ACTION name {"key": "value"}'])
