"""A provider that speaks all three chat APIs, and refuses what the hosted ones are said to refuse.

Servers that run here accept false signatures and misplaced results, so those rules need this one.
Its fields are held to the types in the makers' SDKs. It counts a token for every four characters.
"""

import hashlib
import json
import re
from dataclasses import dataclass, field

from aiohttp import web
from anthropic.types import Message as AnthropicMessage
from anthropic.types.message_create_params import MessageCreateParamsNonStreaming
from openai.types.responses import Response
from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming

BACKENDS = ("openai", "anthropic", "responses")
THOUGHT = "Let me see"
OWN = "own"
"""How the ids of the provider's calls begin."""
_ANTHROPIC_FIELDS = MessageCreateParamsNonStreaming.__annotations__.keys()
_RESPONSES_FIELDS = ResponseCreateParamsNonStreaming.__annotations__.keys()


@dataclass
class Seen:
    """A request, without what is particular to its API."""

    tools: list[str]
    texts: list[str] = field(default_factory=list)
    """What the system and the user said."""
    results: list[str] = field(default_factory=list)


@dataclass
class Says:
    """A reply. A call is a name and its arguments."""

    text: str = ""
    calls: tuple[tuple[str, object], ...] = ()
    tokens: int = 10


class Refused(Exception):
    pass


def need(holds, complaint):
    if not holds:
        raise Refused(complaint)


class Provider:
    """An `answer` for `faulty_server.serve`. `script(seen)` gives a `Says`, or the reply's text."""

    def __init__(self, script, *, context=100_000):
        self.script, self.context = script, context
        self.demands_signatures = True
        self.accepted, self.refusals = [], []
        self.verified = 0
        """How many signatures have come back."""

    def __call__(self, path, body):
        routes = {
            "/v1/chat/completions": self._chat,
            "/v1/messages": self._messages,
            "/v1/responses": self._responses,
        }
        try:
            reply = routes[path](body)
        except Refused as refusal:
            self.refusals.append(str(refusal))
            error = {"type": "invalid_request_error", "message": str(refusal)}
            return web.json_response({"type": "error", "error": error}, status=400)
        self.accepted.append(body)
        return reply

    def _sign(self, id):
        return "signed" + hashlib.sha256(id.encode()).hexdigest()[:12]

    def _check_call(self, id, name, signature):
        """A call that this provider made must come with its signature."""
        need(re.fullmatch(r"[\w-]{1,64}", name), "A call has a bad name.")
        if signature or (id.startswith(OWN) and self.demands_signatures):
            need(signature == self._sign(id.split("-")[0]), "A signature is missing or false.")
            self.verified += 1

    def _play(self, seen, conversation, budget):
        """The script's reply, its id, the prompt's tokens, and whether the reply was cut off."""
        need(all(re.fullmatch(r"[\w-]{1,64}", name) for name in seen.tools), "Bad tool name.")
        need(len(set(seen.tools)) == len(seen.tools), "Tool names must be unique.")
        prompt = len("".join(seen.texts + seen.results)) // 4 + 1
        room = self.context - prompt
        need(0 < (budget or room) <= room, "That is too much.")
        says = self.script(seen)
        says = Says(says) if isinstance(says, str) else says
        id = f"{OWN}{len(self.accepted)}x{len(conversation)}"
        if says.tokens > (budget or room):
            return Says(tokens=budget or room), id, prompt, True
        return says, id, prompt, False

    def _chat(self, body):
        seen = Seen([tool["function"]["name"] for tool in body.get("tools", ())])
        ids = []
        for message in body["messages"]:
            known = {"role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content"}
            need(message.keys() <= known, "A message has a strange field.")
            for call in message.get("tool_calls", ()):
                ids.append(call["id"])
                signature = call.get("extra_content", {}).get("signature")
                self._check_call(call["id"], call["function"]["name"], signature)
                has_thought = message.get("reasoning_content") == THOUGHT
                need(has_thought or not signature, "The thought must come back.")
            need(message["role"] != "tool" or message["tool_call_id"] in ids, "It has no call.")
            if message["role"] != "assistant":
                kind = seen.results if message["role"] == "tool" else seen.texts
                kind.append(message["content"])
        says, id, prompt, is_cut = self._play(seen, body["messages"], body.get("max_tokens"))
        calls = [
            {
                "id": f"{id}-{place}",
                "function": {"name": name, "arguments": _as_text(arguments)},
                "extra_content": {"signature": self._sign(id)},
            }
            for place, (name, arguments) in enumerate(says.calls)
        ]
        message = {"content": says.text, "reasoning_content": THOUGHT, "tool_calls": calls}
        usage = {
            "prompt_tokens": prompt + 300,
            "prompt_tokens_details": {"cached_tokens": 100, "cache_write_tokens": 200},
            "completion_tokens": says.tokens,
            "completion_tokens_details": {"reasoning_tokens": 1},
        }
        finish = "length" if is_cut else "stop"
        return {"choices": [{"message": message, "finish_reason": finish}], "usage": usage}

    def _messages(self, body):
        for name in sorted(body.keys() - _ANTHROPIC_FIELDS):
            raise Refused(f"{name}: Extra inputs are not permitted")
        need("max_tokens" in body, "max_tokens: Field required")
        need(body["max_tokens"] > body.get("thinking", {}).get("budget_tokens", 0), "No room.")
        need(json.dumps(body).count('"cache_control"') <= 4, "Too many cache marks.")
        tools, messages = body.get("tools", ()), body["messages"]
        need(all(tool["input_schema"]["type"] == "object" for tool in tools), "Bad schema.")
        roles = [message["role"] for message in messages]
        need(roles == ["user", "assistant"] * (len(roles) // 2) + ["user"], "Bad roles.")
        seen = Seen([tool["name"] for tool in tools], [b["text"] for b in body.get("system", ())])
        ids, waiting = [], []
        for message in messages:
            blocks = message["content"]
            need(blocks and blocks[-1]["type"] != "thinking", "A message has no content.")
            need(all(b["text"].strip() for b in blocks if b["type"] == "text"), "Blank text.")
            if message["role"] == "user":
                results, texts = blocks[: len(waiting)], blocks[len(waiting) :]
                need([b.get("tool_use_id") for b in results] == waiting, "Results come first.")
                need(all(b["type"] == "text" for b in texts), "A result has no call.")
                seen.results += [block["content"] for block in results]
                seen.texts += [block["text"] for block in texts]
                continue
            calls = [block for block in blocks if block["type"] == "tool_use"]
            for call in calls:
                need(re.fullmatch(r"[\w-]+", call["id"]) and call["id"] not in ids, "Bad id.")
                need(isinstance(call["input"], dict), "Bad input.")
                if call["id"].startswith(OWN):
                    self._check_call(call["id"], call["name"], blocks[0].get("signature"))
                    need(blocks[1] == {"type": "redacted_thinking", "data": "x"}, "It is lost.")
                ids.append(call["id"])
            waiting = [call["id"] for call in calls]
        says, id, prompt, is_cut = self._play(seen, messages, body["max_tokens"])
        content = [
            {"type": "thinking", "thinking": THOUGHT, "signature": self._sign(id)},
            {"type": "redacted_thinking", "data": "x"},
            {"type": "text", "text": says.text},
        ]
        for place, (name, arguments) in enumerate(says.calls):
            call = {"id": f"{id}-{place}", "name": name, "input": arguments}
            content.append({"type": "tool_use", **call})
        reply = {
            "id": id,
            "type": "message",
            "role": "assistant",
            "model": "m",
            "content": content,
            "stop_reason": "max_tokens" if is_cut else "tool_use" if says.calls else "end_turn",
            "usage": {
                "input_tokens": prompt,
                "cache_read_input_tokens": 100,
                "cache_creation_input_tokens": 200,
                "output_tokens": says.tokens,
                "output_tokens_details": {"thinking_tokens": 1},
            },
        }
        AnthropicMessage.model_validate(reply)
        return reply

    def _responses(self, body):
        for name in sorted(body.keys() - _RESPONSES_FIELDS):
            raise Refused(f"Unknown parameter: '{name}'.")
        need(body.get("store") is False, "This organisation may store nothing.")
        need(body.get("max_output_tokens", 16) >= 16, "The budget is below the minimum.")
        tools, items = body.get("tools", ()), body["input"]
        need(all(tool["strict"] is False for tool in tools), "A schema is not strict.")
        seen, waiting, signature = Seen([tool["name"] for tool in tools]), [], None
        for item, after in zip(items, [*items[1:], {}], strict=True):
            if item.get("type") == "reasoning":
                need("id" in after and after["type"] != "reasoning", "Reasoning stands alone.")
                signature = item["encrypted_content"]
            elif item.get("type") == "function_call":
                self._check_call(item["call_id"], item["name"], signature)
                need(_is_json(item["arguments"]), "A call has bad arguments.")
                waiting.append(item["call_id"])
            elif item.get("type") == "function_call_output":
                need(item["call_id"] in waiting, "A result has no call.")
                waiting.remove(item["call_id"])
                seen.results.append(item["output"])
                signature = None
            elif item["role"] == "assistant":
                need("id" not in item or "phase" in item, "A message has lost its phase.")
            else:
                seen.texts.append(item["content"])
                signature = None
        need(not waiting, "A call has no result.")
        says, id, prompt, is_cut = self._play(seen, items, body.get("max_output_tokens"))
        thought = {"summary": [{"type": "summary_text", "text": THOUGHT}]}
        output = [{"type": "reasoning", "id": id, "encrypted_content": self._sign(id), **thought}]
        if says.text:
            output.append(said(says.text, "commentary" if says.calls else "final_answer"))
        for place, (name, arguments) in enumerate(says.calls):
            call = {"call_id": f"{id}-{place}", "name": name, "arguments": _as_text(arguments)}
            output.append({"type": "function_call", "id": f"fc_{place}", **call})
        reply = {
            "id": id,
            "object": "response",
            "created_at": 0,
            "model": "m",
            "output": output,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": prompt + 300,
                "input_tokens_details": {"cached_tokens": 100, "cache_write_tokens": 200},
                "output_tokens": says.tokens,
                "output_tokens_details": {"reasoning_tokens": 1},
                "total_tokens": prompt + 300 + says.tokens,
            },
        }
        Response.model_validate(reply)
        return reply


def said(text, phase):
    """A message among the output items of the Responses API."""
    content = [{"type": "output_text", "text": text, "annotations": []}]
    fields = {"id": "msg", "role": "assistant", "status": "completed", "phase": phase}
    return {"type": "message", "content": content, **fields}


def _as_text(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def _is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
