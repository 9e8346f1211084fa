"""`forkgym/MultipleChoice-v0`: questions with lettered choices, such as GPQA's and MMLU's."""

import random
import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

from forkgym.core.messages import Message
from forkgym.core.settings import checked_options
from forkgym.core.task import Task
from forkgym.envs.builtin.data_env import DataEnv
from forkgym.envs.data import fields
from forkgym.envs.registry import register

_LETTERS = string.ascii_uppercase
_INSTRUCTION = "Choose one answer. End your reply with a line of the form `Answer: LETTER`."
_MOST_INCORRECT = len(_LETTERS) - 1
_DRESSING = r"(?:[\s*$`(\[{]|\\(?:boxed|text\w*|math\w+)\b){0,20}"
"""What models write before a letter: Markdown, brackets and LaTeX."""
_LETTER = r"(?![AI] (?!(?:or|and|is|because|since)\b)[a-z])(?P<letter>[A-Z])(?![\w'])"
"""A capital that stands alone, and is not the first word of "A good choice" or "I think"."""
_ANNOUNCEMENT = r"\b(?i:answer)[ *]*(?::|is\b:?)|\\boxed\b"
_WHOLE_REPLY = r"\A(?=\W*[A-Z]\W*\Z)"
_STATED = re.compile(rf"(?:{_ANNOUNCEMENT}|{_WHOLE_REPLY}){_DRESSING}{_LETTER}")
_ANOTHER = re.compile(rf"[ *$`)\]}}]*(?:[,/&](?: ?or\b)?|\bor\b|\band\b){_DRESSING}{_LETTER}")


@register("forkgym/MultipleChoice-v0")
class MultipleChoice(DataEnv):
    """Answer a question by choosing one of its lettered choices."""

    system_prompt = ""

    @checked_options
    def __init__(
        self, *, data: Any = None, instruction: str = _INSTRUCTION, shuffle: bool = True
    ) -> None:
        """Make an environment in which one reply names the letter of a choice.

        Args:
            data: The questions, in GPQA's layout or with `choices` and an `answer`. Without data,
                the tasks are generated sums.
            instruction: Text that comes before each question.
            shuffle: Whether the seed orders the choices. Turn it off if they refer to each other,
                as "both A and B" does.

        Example:
            env = MultipleChoice(data="gpqa_diamond.csv")
        """
        self._use(data)
        self.instruction = instruction
        self.shuffle = shuffle

    def _generate(self, split: str, index: int) -> dict[str, Any]:
        rng = random.Random(f"{split}-{index}")
        a, b = rng.randint(100, 999), rng.randint(100, 999)
        sums = rng.sample(range(a + b - 2, a + b + 3), 5)
        return {"question": f"What is {a} plus {b}?", "choices": sums, "right": sums.index(a + b)}

    def prepare_tasks(self, rows: Sequence[Task]) -> list[Task]:
        return fields.convert(rows, _read_question)

    def start(self, task: Task) -> str:
        self.choices: list[str] = list(task["choices"])
        if self.shuffle:
            self.np_random.shuffle(self.choices)
        lines = [f"{letter}) {text}" for letter, text in zip(_LETTERS, self.choices, strict=False)]
        return "\n\n".join([self.instruction, task["question"], "\n".join(lines)]).lstrip()

    def score(self, answer: str) -> float:
        letter = stated_letter(answer)
        self.add_details(answer=letter, official_success=self._is_right(self._as_official(answer)))
        return float(self._is_right(letter))

    def _is_right(self, letter: str | None) -> bool:
        # By the text, since a few of GPQA's questions have one choice twice.
        chosen = dict(zip(_LETTERS, self.choices, strict=False)).get(letter or "")
        return bool(chosen == self.task["choices"][self.task["right"]])

    def _as_official(self, answer: str) -> str | None:
        """The letter that simple-evals reads: the first after any `Answer:`, even in a word."""
        last = _LETTERS[len(self.choices) - 1]
        found = re.search(rf"answer[ \t]*:[ \t]*\$?([A-{last}])", answer, re.IGNORECASE)
        return found[1] if found else None

    @staticmethod
    def answer(task: Mapping[str, Any]) -> str:
        """Give the right choice's text, which probes score. Its letter differs by episode."""
        return str(task["choices"][task["right"]])

    @staticmethod
    def privileged(task: Mapping[str, Any]) -> str:
        """Give the right choice, as a note that the policy does not see."""
        return f"The answer is: {task['choices'][task['right']]}"

    @staticmethod
    def oracle(task: Mapping[str, Any], messages: Sequence[Message]) -> str:
        """Name the letter that the right choice has in this episode."""
        right = re.escape(task["choices"][task["right"]])
        letters = re.findall(rf"(?m)^([A-Z])\) {right}(?=\n[A-Z]\) |\Z)", messages[-1].content)
        return f"Answer: {letters[-1]}"


def stated_letter(reply: str) -> str | None:
    """The letter that a reply last gives as its answer. None if there is none, or a list."""
    statements = list(_STATED.finditer(reply))
    if not statements or _ANOTHER.match(reply, statements[-1].end()):
        return None
    return statements[-1]["letter"]


def _read_question(row: Task) -> dict[str, Any]:
    """Convert a row to a `question`, its `choices`, and the index of the `right` one."""
    question = fields.needed(row, "question", "problem", "prompt").strip()
    if "incorrect_answer_1" in row:
        correct = fields.needed(row, "correct_answer")
        names = (f"incorrect_answer_{number}" for number in range(1, _MOST_INCORRECT + 1))
        choices = [correct, *(fields.text(row, name) for name in names if name in row)]
        return {"question": question, "choices": _checked(filter(None, choices)), "right": 0}
    if (given := fields.first(row, "choices", "options")) is None:
        raise fields.missing(row, "choices")
    choices = _checked(fields.listed(given))
    return {"question": question, "choices": choices, "right": _right_index(row, choices)}


def _checked(given: Any) -> list[str]:
    choices = [fields.as_text(choice, "choices").strip() for choice in given]
    if not 2 <= len(choices) <= len(_LETTERS):
        raise ValueError(f"there must be a list of 2 to 26 choices, and not {len(choices)}")
    return choices


def _right_index(row: Task, choices: list[str]) -> int:
    """The index of the right choice. Refuses an `answer` that could mean two of them."""
    if index := fields.text(row, "right", "answer_index"):
        meanings = {int(index)} if index.isdecimal() else set()
        answer = index
    else:
        answer = fields.needed(row, "answer").strip()
        meanings = {choices.index(answer)} if answer in choices else set()
        if len(answer) == 1 and answer.upper() in _LETTERS[: len(choices)]:
            meanings.add(_LETTERS.index(answer.upper()))
        if answer.isdecimal() and int(answer) < len(choices) and meanings:
            meanings.add(int(answer))  # it is a choice's text, but may be an index too
    if len(meanings) != 1 or max(meanings) >= len(choices):
        raise ValueError(
            f"the answer {answer!r:.60} must be the letter or the text of exactly one choice. If "
            "it counts the choices from 0, as in MMLU, set columns.answer_index=answer"
        )
    return meanings.pop()
