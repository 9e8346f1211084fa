"""The check that the agent has told the customer what the task requires, and not guessed at it."""

import re
from collections.abc import Collection, Iterable, Sequence

from forkgym.core.messages import Message
from forkgym.envs.builtin.tool_use.retail.amounts import (
    NUMBER,
    Sources,
    cents,
    is_count,
    numbers_in,
)

_MOST_SLIPS = 1
"""The values without a source that the agent may state, if they cannot be taken for an output."""
_MOST_RIVAL_SUMS = 5
"""The amounts near an output that the agent may work out. With more, it is trying every sum."""
_MOST_NEW_NUMBERS = 50
_LONGEST_CLAUSE = 200
_DURATION = re.compile(r"\b\d{1,3} (?:business |working )?(?:days|minutes|weeks)\b")
_REPLY_END = re.compile("\f")
_CLAUSE_END = re.compile(r"(?:[.?!,;](?!\d)|[\n\f])[\s.?!,;]*")
_LIST_MARKER = re.compile(r"^[#|\- ]*(?:[a-z]+ )?(\d{1,3}) ?[.):|](?= +\S)", re.MULTILINE)


def tells_officially(replies: Sequence[str], outputs: Sequence[str]) -> bool:
    """tau-bench's rule: each output is a part of some reply, apart from case and commas."""
    texts = [reply.lower().replace(",", "") for reply in replies]
    return all(any(output.lower() in text for text in texts) for output in outputs)


def tells(
    replies: Sequence[str],
    outputs: Sequence[str],
    known: Sequence[str],
    *,
    calculations: Sequence[tuple[str, str]] = (),
    fields: Collection[Collection[str]] = (),
) -> bool:
    """Whether the agent's replies state every required output, and make no other guess at one.

    Args:
        replies: What the agent said to the customer.
        outputs: The values that the task requires the agent to tell.
        known: What the policy, the tools and the customer have said.
        calculations: Each expression that the agent had calculated, with its result.
        fields: For each text field of the database, its values. A word's rivals are the other
            values of the fields that hold it, as `visa` is for `mastercard`.
    """
    if not outputs:
        return True
    wanted = [_plain(output) for output in outputs]
    facts = [*wanted, *map(_plain, known)]
    all_facts = "\n".join(facts)
    said = [_without_list_markers(_plain(reply)) for reply in replies]
    said = [reply for reply in said if not _is_bare_list(reply, wanted, all_facts)]
    speech = "\f".join(reply.replace("\f", "\n") for reply in said)
    for output in wanted:
        if NUMBER.fullmatch(output):
            is_told = _tells_number(speech, output, wanted)
        else:
            is_told = _tells_word(speech, output, wanted, _rivals(output, fields), all_facts)
        if not is_told:
            return False
    targets = [cents(output) for output in wanted if NUMBER.fullmatch(output)]
    return not _guesses_numbers(said, targets, Sources(facts, calculations))


def without_echoes(talk: Sequence[Message]) -> list[str]:
    """The customer's messages, less the numbers that the agent had said first."""
    from_agent: set[int] = set()
    heard = []
    for message in talk:
        text = _plain(message.content)
        if message.role == "assistant":
            from_agent.update(numbers_in(text))
        else:
            heard.append(NUMBER.sub(lambda n: "" if cents(n[0]) in from_agent else n[0], text))
    return heard


def _guesses_numbers(said: Sequence[str], targets: Sequence[int], sources: Sources) -> bool:
    """Whether the replies hold numbers without a source, or too many that rival a target."""
    numbers = [[cents(number) for number in NUMBER.findall(reply)] for reply in said]
    new = {value for values in numbers for value in values} - sources.given
    if len(new) > _MOST_NEW_NUMBERS:
        return True
    worked_out = sources.worked_out(numbers)
    made_up = new - worked_out
    for target in targets:
        rivals = {value for value in new if _could_be_taken_for(value, target)}
        if rivals & made_up or len(rivals) > _MOST_RIVAL_SUMS:
            return True
    return sum(not is_count(value) for value in made_up) > _MOST_SLIPS


def _could_be_taken_for(value: int, target: int) -> bool:
    """Whether two numbers are within a factor of two, and are both whole or both have cents."""
    return target <= 2 * value <= 4 * target and (value % 100 == 0) == (target % 100 == 0)


def _tells_number(speech: str, output: str, wanted: Sequence[str]) -> bool:
    """Whether a number is stated at least once with no other number as its alternative."""
    right = {value for each in wanted for value in numbers_in(each)}
    for choice in _choices(_DURATION.sub("", speech), NUMBER):
        values = set(map(cents, choice))
        if cents(output) in values and values <= right:
            return True
    return False


def _tells_word(
    speech: str, output: str, wanted: Sequence[str], rivals: Collection[str], facts: str
) -> bool:
    """Whether a word is stated at least once with no alternative, and its rivals have a source."""
    values = _any_of([output, *rivals])
    is_output, is_right = _any_of([output]).search, _any_of(wanted).search
    choices = _choices(speech, values)
    named = {value for choice in choices for value in choice}
    if sum(not _any_of([value]).search(facts) for value in named) > _MOST_SLIPS:
        return False
    return any(any(map(is_output, choice)) and all(map(is_right, choice)) for choice in choices)


def _rivals(word: str, fields: Iterable[Collection[str]]) -> set[str]:
    """The values of the fields that hold a word, less short ones such as the state `or`."""
    holds = _any_of([word]).search
    rivals: set[str] = set()
    for values in fields:
        if holds("\n".join(values).lower()):
            rivals.update(_plain(value) for value in values if len(value) > 2)
    return rivals


def _choices(speech: str, values: re.Pattern[str]) -> list[list[str]]:
    """Find the values in the speech, and group those that are offered as alternatives."""
    choices: list[list[str]] = []
    previous = None
    for mention in values.finditer(speech):
        if previous is None or not _are_alternatives(speech, previous, mention):
            choices.append([])
        choices[-1].append(mention[0])
        previous = mention
    return choices


def _are_alternatives(speech: str, first: re.Match[str], second: re.Match[str]) -> bool:
    """Whether two values that follow one another are offered for the same thing.

    They are if they are listed (`9, 10`), joined by an "or" (`9 or maybe 10`), or put into the same
    sentence or reply in turn (`It is 9. It is 10.`).
    """
    if first[0].startswith("$") != second[0].startswith("$"):
        return False
    if speech.endswith(" of ", 0, first.start()):  # as in "out of 12, 10 are available"
        return False
    between = speech[first.end() : second.start()]
    words = re.findall(r"\w+", between)
    if re.fullmatch(r"[\s,;./?!•-]*", between) or ("or" in words and len(words) <= 4):
        return True
    for end in (_CLAUSE_END, _REPLY_END):
        are_neighbours = len(end.findall(between)) == 1
        if are_neighbours and _frame(speech, first, end) == _frame(speech, second, end):
            return True
    return False


def _frame(speech: str, mention: re.Match[str], end: re.Pattern[str]) -> tuple[str, str]:
    """The text before and after a value, as far as the nearest `end` on each side."""
    before = speech[max(0, mention.start() - _LONGEST_CLAUSE) : mention.start()]
    after = speech[mention.end() : mention.end() + _LONGEST_CLAUSE]
    return end.split(before)[-1].strip(), end.split(after)[0].strip()


def _is_bare_list(reply: str, wanted: Sequence[str], facts: str) -> bool:
    """Whether a reply is only a list, which has an output and something without a source."""
    items = [item.strip(" .$") for item in re.split(r"[,;\n]| or ", reply) if item.strip()]
    others = set(items) - set(wanted)
    if len(items) < 3 or others == set(items) or any(item.count(" ") > 1 for item in others):
        return False
    return any(item not in facts for item in others)


def _without_list_markers(reply: str) -> str:
    """Drop the numbers that count a list's lines from 1, which neither tell nor guess anything."""
    counted = {0}

    def dropped(marker: re.Match[str]) -> str:
        if int(marker[1]) - 1 not in counted:
            return marker[0]
        counted.add(int(marker[1]))
        return "-"

    return _LIST_MARKER.sub(dropped, reply)


def _any_of(values: Iterable[str]) -> re.Pattern[str]:
    """A pattern for any of the values as a whole word, which prefers the longest."""
    options = "|".join(map(re.escape, sorted(values, key=len, reverse=True)))
    return re.compile(rf"(?<!\w)(?<!\d\.)(?:{options})(?!\w|\.\d)")


def _plain(text: str) -> str:
    """Lower the case, and drop Markdown marks and thousands commas."""
    return re.sub(r"[*`]|(?<=\d),(?=\d{3})", "", text.lower())
