"""What a provider needs back is stored with its reply, and changes nothing else."""

import pytest

from forkgym.agents.context import estimated_tokens
from forkgym.core import tree_format
from forkgym.core.llm_client.provider_data import provider_data_of, with_provider_data
from forkgym.core.messages import Message
from forkgym.core.task import Task
from forkgym.core.tree import Tree, Turn
from forkgym.envs.chat_model import ChatModel

PLAIN = Message("assistant", "Hi \ud800", reasoning="hm " * 300)
SIGNED = with_provider_data(PLAIN, "provider", [{"signature": "abc"}])


def test_it_is_stored_in_a_rewritten_history_too():
    line = tree_format.dumps(Tree(Task(), [Turn(history=(SIGNED,), message=PLAIN)]))
    (turn,) = tree_format.loads(line).turns()
    assert provider_data_of(turn.history[0], "provider") == [{"signature": "abc"}]
    assert turn.message.provider_data is None
    with pytest.raises(ValueError, match="must be text"):
        tree_format.loads(line.replace('"provider":"provider"', '"provider":1'))


def test_a_dict_from_outside_cannot_bring_it_in():
    given = PLAIN.to_dict() | {"provider_data": vars(SIGNED.provider_data)}
    assert Message.from_dict(given).provider_data is None


def test_reasoning_that_is_sent_back_counts_towards_the_context():
    assert estimated_tokens([SIGNED], []) - estimated_tokens([PLAIN], []) in (301, 302)


def test_unused_options_are_not_among_the_settings_that_identify_a_run():
    assert ChatModel(model="m").model_dump().keys() == {
        *("model", "base_url", "api_key_env", "timeout", "retries", "requests_per_minute"),
        *("input_price", "output_price", "omit", "temperature", "max_tokens"),
    }
    used = ChatModel(model="m", backend="anthropic", prompt_cache=False, reasoning_effort="none")
    assert ChatModel(**used.model_dump()) == used
