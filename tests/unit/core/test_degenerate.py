"""A model that collapses repeats one piece. Read in quadratic time, that would stall the run."""

import pytest

from forkgym.algos.growth.r3l import read_report
from forkgym.core.syntax.replies import parse_reply
from forkgym.envs.builtin.search.scoring import set_scores
from forkgym.envs.builtin.tool_use.retail.outputs import tells
from tests.support.calls import TOOLS, every_syntax

PIECES = ["\n", "- \n", "1", "1, ", "a;", "a\n", "f(\n", "{", " "]
pytestmark = [pytest.mark.timeout(60), pytest.mark.parametrize("piece", PIECES)]


def repeated(piece):
    return piece * (300_000 // len(piece))


@every_syntax
def test_no_call_is_made(syntax, piece):
    assert all(call.error for call in parse_reply(repeated(piece), syntax, TOOLS).tool_calls)


def test_a_reflection_is_malformed(piece):
    assert read_report(repeated(piece), 3) is None


def test_nothing_is_scored(piece):
    assert not tells([repeated(piece)], ["10"], [])
    assert not any(set_scores(repeated(piece), [["x"]]).values())
