"""Token-exact contexts: what was sampled is kept as ids and never encoded again."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from forkgym.agents.rendering.probes import ASK, ASK_AGAIN, CALLING, REPLY, RESULT, TOOL
from forkgym.agents.rendering.template import Template
from forkgym.agents.settings import Chat
from forkgym.core.errors import UsageError, describe
from forkgym.core.messages import Message, ToolCall, ToolSchema
from forkgym.core.model_folders import base_of, loading
from forkgym.core.syntax.replies import parse_reply
from forkgym.core.tree import Turn, offered, stored


def load_tokenizer(model: str) -> Any:
    """Load a model's tokenizer. An adapter folder without one uses its base model's."""
    from transformers import AutoTokenizer

    base = base_of(model)
    with loading(model):
        own = (Path(model) / "tokenizer_config.json").is_file()
        return AutoTokenizer.from_pretrained(model if own else base, trust_remote_code=False)


def _stop_ids(model: str) -> list[int]:
    """Read a model's end-of-sequence ids from its config files, as transformers and vLLM do.

    The sampling defaults in those files never apply.
    """
    from transformers import GenerationConfig, PreTrainedConfig

    ends: Any = None
    try:
        ends = GenerationConfig.from_pretrained(model).eos_token_id
    except OSError:
        with contextlib.suppress(OSError):
            ends = PreTrainedConfig.get_config_dict(model)[0].get("eos_token_id")
    return [ends] if isinstance(ends, int) else list(ends or ())


class Renderer:
    """Encodes a turn's messages as context ids, and decodes sampled ids as a message."""

    def __init__(self, tokenizer: Any, chat: Chat, stop_ids: Sequence[int] = ()) -> None:
        self.tokenizer = tokenizer
        self.template = Template(tokenizer, chat)
        ends = {*stop_ids, tokenizer.eos_token_id, *self.template.ends.stops}
        self.stop_ids = sorted(end for end in ends if end is not None)
        # Any other stop token, such as a base model's end of text, leaves the turn to be closed.
        known = (end for end in self.stop_ids if self.decode([end]) in str(tokenizer.chat_template))
        self._closers = {*self.template.ends.stops, *known}
        cases = {
            ("user", False): (REPLY, ASK_AGAIN, []),
            ("user", True): (REPLY, ASK_AGAIN, [TOOL] if self.template.native else []),
            ("tool", True): (CALLING, RESULT, [TOOL] if self.template.native else []),
        }
        self._appendable = {
            kind
            for kind, case in cases.items()
            if chat.history == "append" and self._can_append(*case)
        }
        """Each role whose messages are appended, with whether tools are then on offer."""
        self.appends = len(self._appendable) == len(cases)
        """Whether every episode keeps its earlier tokens, and is never rendered anew."""

    @classmethod
    def load(cls, model: str, chat: Chat) -> "Renderer":
        """Make the renderer of a model, given as a folder or a Hugging Face id."""
        base, tokenizer = base_of(model), load_tokenizer(model)
        if chat.template:
            try:
                tokenizer.chat_template = Path(chat.template).read_text("utf-8-sig")
            except (OSError, ValueError) as error:
                raise UsageError(f"Cannot read chat.template: {describe(error)}") from None
        return cls(tokenizer, chat, _stop_ids(base))

    def rendered(self, turn: Turn) -> Turn:
        """Set a turn's `extends` and `context_ids`, and return the turn."""
        turn.extends, turn.context_ids = self._context(turn)
        return turn

    def _context(self, turn: Turn) -> tuple[Turn | None, list[int]]:
        """The turn whose tokens this one continues, if any, and the ids that follow them."""
        earlier, tools = turn.continues, offered(turn)
        if earlier is None or not earlier.action_length:
            return None, self.template.ids(turn.seen(), tools)
        new = [*turn.lead, *turn.prompt]
        if tools == offered(earlier) and self._is_appendable(new, tools):
            ids = self._after_reply(new, tools)
            said_last = stored(earlier, "action_ids")[-1]
            # A model has never seen its turn go on from an end that the template would replace.
            is_replaced = said_last != ids[0] and said_last in self.template.ends.stops
            if not is_replaced:
                return earlier, ids[1:] if said_last in self._closers else ids
        ids = self.template.ids(turn.seen(), tools)
        seen = earlier.full_context() + earlier.action_ids
        if ids[: len(seen)] == seen:
            return earlier, ids[len(seen) :]
        return None, ids

    def _is_appendable(self, new: Sequence[Message], tools: Sequence[ToolSchema]) -> bool:
        roles = {message.role for message in new}
        if "assistant" in roles:  # an outside agent may add replies of its own
            return False
        kinds = {("tool", True) if role == "tool" else ("user", bool(tools)) for role in roles}
        return kinds <= self._appendable if kinds else self.appends

    def read(
        self, context: Sequence[int], action: list[int], tools: Sequence[ToolSchema]
    ) -> Message:
        """Parse the ids that were sampled after `context` into reasoning, text and tool calls."""
        text = self.decode(action[:-1] if action[-1] in self.stop_ids else action)
        syntax, layout = self.template.syntax, self.template.layout
        return parse_reply(text, syntax, tools, thinking=self.opens_thought(context), layout=layout)

    def opens_thought(self, context: Sequence[int]) -> bool:
        """Whether the context ends by opening reasoning, so that the reply starts inside it."""
        opening = self.template.layout.opening
        enough_tokens = len(opening.encode()) + 2
        return self.decode(list(context[-enough_tokens:])).rstrip().endswith(opening)

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _after_reply(self, messages: list[Message], tools: Sequence[ToolSchema]) -> list[int]:
        """The end token of a reply, then `messages`, then the opening of the next reply.

        Cut from a stand-in conversation, so that the system prompt and BOS do not come again.
        """
        calls = [ToolCall(m.name, id=m.tool_call_id) for m in messages if m.role == "tool"]
        reply = Message("assistant", tool_calls=tuple(calls)) if calls else REPLY
        opening = self.template.ids([ASK], tools)
        ids = self.template.ids([ASK, reply, *messages], tools)
        ends = self.template.ends
        # Calls that the template cannot write are given to it as the text of an answer.
        has_calls = calls and self.template.writes(calls)
        end = ends.calls if has_calls else ends.past_answer
        end_positions = [i for i, token in enumerate(ids) if token == end]
        end_of_reply = end_positions[sum(token == end for token in opening)]
        return ids[end_of_reply:]

    def _can_append(self, reply: Message, answer: Message, tools: list[ToolSchema]) -> bool:
        """Whether an answer to a reply is written the same, whatever came before it."""
        try:
            tail = self._after_reply([answer], tools)
        except IndexError:  # no token closes a reply
            return False
        text = self.decode(tail)
        # A template that moves the list of tools to the latest question would have it repeated.
        if answer.content not in text or TOOL["function"]["description"] in text:
            return False
        whole = self.template.ids([ASK, reply, answer, reply, answer], tools)
        return whole[-len(tail) :] == tail
