"""Each kind of token is counted once, at its own price."""

import pytest

from forkgym.core.llm_client import notices
from forkgym.core.llm_client.prices import Usage
from forkgym.core.llm_client.settings import ServerSettings

PLAIN = {"prompt_tokens": 100, "completion_tokens": 30}
THINKS = {"completion_tokens_details": {"reasoning_tokens": 20}}


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        ({"prompt_tokens_details": None}, (100, 0, 0, 30, 0)),
        ({"prompt_cache_hit_tokens": 60}, (40, 60, 0, 30, 0)),
        ({**THINKS, "total_tokens": 130}, (100, 0, 0, 10, 20)),
        ({**THINKS, "total_tokens": 150}, (100, 0, 0, 30, 20)),  # reasoning only in the total
        ({"total_tokens": 150}, (100, 0, 0, 30, 20)),
    ],
)
def test_servers_ways_of_counting(usage, expected):
    assert Usage.read(PLAIN | usage) == Usage(*expected)


def test_a_missing_price_is_the_usual_one_and_a_price_of_0_is_free(caplog):
    notices.warn_once.cache_clear()
    usage, usual = Usage(1, 10, 100, 1000, 10_000), {"input_price": 1e6, "output_price": 2e6}
    assert usage.cost(ServerSettings(**usual)) == 111 + 22_000
    assert "set cache_write_price" in caplog.text
    assert usage.cost(ServerSettings(**usual, cached_input_price=0, reasoning_price=0)) == 2101
