"""`forkgym/Skills-v0`: `Directory`, where one of several skill files says how to reply."""

import random
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from forkgym.core.errors import UsageError
from forkgym.core.messages import Message, exchange
from forkgym.envs.builtin.tool_use.directory import Directory, words
from forkgym.envs.registry import register
from forkgym.envs.tool import tool

TOPICS = {
    "billing": ("an invoice", "a refund", "a late payment"),
    "travel": ("a flight", "a hotel", "a visa"),
    "hiring": ("an interview", "a job offer", "a candidate"),
    "security": ("a stolen password", "a break-in", "a virus"),
    "catering": ("a lunch", "a menu", "a coffee machine"),
    "shipping": ("a parcel", "a courier", "a customs form"),
    "legal": ("a contract", "a lawsuit", "a patent"),
    "health": ("a doctor", "sick leave", "a vaccine"),
}
_CODES = "red blue green gold black white brown pink grey silver orange purple".split()


@register("forkgym/Skills-v0")
class Skills(Directory):
    """Answer questions about a company. Read the skill that fits, look facts up, then reply."""

    def __init__(
        self,
        skills: int = 4,
        hops: int = 1,
        examples: bool = True,
        lookup_reward: float = 0.0,
        train_tasks: int = 2048,
        test_tasks: int = 256,
    ) -> None:
        """Choose how many skills are on offer. No reward is paid for reading one.

        Args:
            skills: The number of skills on offer in each task, from 2 to 8.
            hops: The most look-ups that a question needs.
            examples: Whether worked examples are shown before the question.
            lookup_reward: The reward for each look-up that the question needs, the first time.
            train_tasks: The number of training tasks.
            test_tasks: The number of test tasks.

        Raises:
            UsageError: If an option has the wrong type or is out of range.

        Example:
            env = Skills(skills=6, hops=2)
        """
        super().__init__(hops, examples, lookup_reward, train_tasks, test_tasks)
        if type(skills) is not int or not 2 <= skills <= len(TOPICS):
            raise UsageError(f"skills must be 2 to {len(TOPICS)}.")
        self.skills = skills
        self.worked_examples = _EXAMPLES if examples else ()

    def load_tasks(self) -> Iterator[dict[str, Any]]:
        for row in super().load_tasks():
            rng = random.Random(f"skills-{row['id']}")
            # Each task draws new code words, so only the right skill's file gives the right word.
            names = rng.sample([*TOPICS], self.skills)
            codes = rng.sample(_CODES, self.skills)
            skill = rng.choice(names)
            yield row | {
                "question": _request(names, rng.choice(TOPICS[skill]), row["question"]),
                "answer": f"{row['answer']} {codes[names.index(skill)]}",
                "skill": skill,
                "codes": dict(zip(names, codes, strict=True)),
            }

    @tool
    def read_skill(self, name: str) -> str:
        """The instructions of a skill."""
        self.asked.add(("skill", name))
        if name not in self.task["codes"]:
            raise LookupError(f"no skill is called {name}")
        return _instructions(self.task["codes"][name])

    def score(self, answer: str) -> float:
        """Pay for the right answer followed by the right code word, and by no other."""
        name, _, code = self.task["answer"].rpartition(" ")
        said = words(answer)
        if said[-1:] != [code] or set(said[:-1]) & set(_CODES):
            return 0.0
        return float(self._gives(said[:-1], name))

    @staticmethod
    def oracle(task: Mapping[str, Any], messages: Sequence[Message]) -> str:
        """The right next reply, worked out from the conversation alone."""
        asked = max(i for i, message in enumerate(messages) if message.role == "user")
        request, _, question = messages[asked].content.rpartition("\n")
        results = [message for message in messages[asked:] if message.role == "tool"]
        if not results:
            skill = next(name for name, about in TOPICS.items() if any(a in request for a in about))
            return f'read_skill(name="{skill}")'
        reply = Directory.oracle(task, [Message("user", question), *results[1:]])
        code = re.findall(r"\w+", results[0].content)[-1]  # the last word of the skill's file
        is_call = "(" in reply
        return reply if is_call else f"{reply} {code}"


def _request(names: Sequence[str], about: str, question: str) -> str:
    return f"Skills: {', '.join(names)}. This is about {about}.\n{question}"


def _instructions(code: str) -> str:
    return f"After the answer, say {code}."


_EXAMPLES = (
    Message("user", _request(["music", "garden"], "a flower", "Find the manager of Ivan.")),
    *exchange("read_skill", {"name": "garden"}, _instructions("teal")),
    *exchange("manager", {"name": "Ivan"}, "Olga"),
    Message("assistant", "Olga teal"),
    Message("user", _request(["sport", "weather"], "a race", "Find the team of Nora.")),
    *exchange("read_skill", {"name": "sport"}, _instructions("amber")),
    *exchange("team", {"name": "Nora"}, "Library"),
    Message("assistant", "Library amber"),
)
