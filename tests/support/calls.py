"""One tool's schema, and a broken call to it in every syntax."""

import pytest

from forkgym.core.syntax.named import SYNTAXES

FIELDS = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "items": {"type": "array"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": FIELDS}}}]
BROKEN = {
    "hermes": '<tool_call>\n{"name": "f", "arguments": {"count": 2,,}}\n</tool_call>',
    "xml": "<tool_call>\n<function=f>\n<parameter=count>\n2\n</function>\n</tool_call>",
    "json": '{"name": "f", "parameters": {"count": 2,,}}',
    "python": "f(count=2,,)",
}
every_syntax = pytest.mark.parametrize("syntax", SYNTAXES.values(), ids=SYNTAXES)
