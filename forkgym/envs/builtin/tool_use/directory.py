"""`forkgym/Directory-v0`: multi-hop questions about a generated company."""

import random
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from forkgym.core.errors import UsageError
from forkgym.core.messages import Message, ToolCall
from forkgym.core.syntax.python_calls import PYTHON_CALLS
from forkgym.core.task import Task, digest
from forkgym.envs.registry import register
from forkgym.envs.tool import tool
from forkgym.envs.tool_env import ToolEnv

PEOPLE = """Adam Alan Alex Alice Amy Andrew Anna Anne Arthur Barbara Ben Bill Brian Bruce Carl Carol
Charles Chris Clara Dan Daniel David Diana Donald Edward Elizabeth Ellen Emily Emma Eric Eva Frank
Fred Gary George Grace Hannah Harry Helen Henry Ian Isaac Jack Jacob James Jane Jason Jean Jeff
Jennifer Jessica Jim Joan Joe John Joseph Julia Karen Kate Kevin Kim Laura Leo Linda Lisa Louis Lucy
Luke Margaret Maria Mark Martha Martin Mary Matthew Max Michael Mike Nancy Nick Oliver Patrick Paul
Peter Philip Rachel Richard Robert Roger Rose Ruth Ryan Sam Sarah Scott Simon Steve Susan Thomas Tim
Victor Walter""".split()
TEAMS = """Accounting Analytics Audit Brand Business Cloud Compliance Content Data Delivery Design
Education Energy Engineering Events Finance Growth Hardware Health Identity Insurance Legal
Marketing Media Mobile Network Operations Planning Platform Policy Product Quality Research Risk
Safety Sales Security Software Strategy Support Testing Training Travel Video""".split()
CITIES = """Amsterdam Athens Atlanta Austin Barcelona Beijing Berlin Boston Brussels Cairo Chicago
Copenhagen Dallas Delhi Denver Detroit Dublin Edinburgh Geneva Houston Istanbul Lisbon London Madrid
Melbourne Miami Milan Montreal Moscow Mumbai Munich Oxford Paris Prague Rome Seattle Shanghai Sydney
Tokyo Toronto Venice Vienna Warsaw""".split()
MAX_HOPS = 8
_NAMES = {name.casefold() for name in (*PEOPLE, *TEAMS, *CITIES)}


def _example(subject: str, *steps: tuple[str, str]) -> Iterator[Message]:
    """The messages of a worked example. Each step is a relation and the result of its look-up."""
    yield Message("user", _question(subject, [relation for relation, _ in steps]))
    for relation, result in steps:
        call = ToolCall(relation, {"name": subject}, id=f"example_{relation}_{subject}")
        yield Message("assistant", tool_calls=(call,))
        yield Message("tool", result, name=relation, tool_call_id=call.id)
        subject = result
    yield Message("assistant", subject)


def _question(subject: str, chain: Sequence[str]) -> str:
    question = f"Find the {chain[0]} of {subject}"
    for relation in chain[1:]:
        pronoun = "its" if relation == "city" else "their"
        question += f", then {pronoun} {relation}"
    return f"{question}."


@register("forkgym/Directory-v0")
class Directory(ToolEnv):
    """Answer questions about a company. Look facts up with the tools, then reply with one word."""

    def __init__(
        self,
        hops: int = 2,
        examples: bool = True,
        lookup_reward: float = 0.0,
        train_tasks: int = 2048,
        test_tasks: int = 256,
    ) -> None:
        """Choose how hard the questions are, and how many there are.

        Args:
            hops: The most look-ups that a question needs, from 1 to `MAX_HOPS`.
            examples: Whether worked examples are shown before the question.
            lookup_reward: The reward for each look-up that the question needs, the first time.
            train_tasks: The number of training tasks.
            test_tasks: The number of test tasks.

        Raises:
            UsageError: If an option has the wrong type or is out of range.

        Example:
            env = Directory(hops=3, lookup_reward=0.1)
        """
        counts = (hops, train_tasks, test_tasks)
        are_positive = all(type(count) is int and count >= 1 for count in counts)
        if not are_positive or hops > MAX_HOPS:
            raise UsageError(f"hops must be 1 to {MAX_HOPS}, and each number of tasks 1 or more.")
        if type(lookup_reward) not in (int, float) or type(examples) is not bool:
            raise UsageError("lookup_reward must be a number, and examples true or false.")
        self.hops = hops
        self.lookup_reward = lookup_reward
        self.sizes = {"train": train_tasks, "test": test_tasks}
        if examples:
            self.worked_examples = _EXAMPLES

    def load_tasks(self) -> Iterator[dict[str, Any]]:
        # Twice as many questions have two look-ups as have one, and so on.
        lengths = [hops for hops in range(1, self.hops + 1) for _ in range(hops)]
        for split, size in self.sizes.items():
            for index in range(size):
                yield _generate(split, index, hops=lengths[index % len(lengths)])

    def start(self, task: Task) -> str:
        self.asked: set[tuple[str, str]] = set()
        return str(task["question"])

    @tool
    def manager(self, name: str) -> str:
        """The manager of a person."""
        return self._look_up("manager", name, "person")

    @tool
    def team(self, name: str) -> str:
        """The team of a person."""
        return self._look_up("team", name, "person")

    @tool
    def city(self, name: str) -> str:
        """The city of a team."""
        return self._look_up("city", name, "team")

    def _look_up(self, relation: str, name: str, kind: str) -> str:
        first_time = (relation, name) not in self.asked
        self.asked.add((relation, name))
        if self.lookup_reward and first_time and [relation, name] in self.task["lookups"]:
            self.reward(self.lookup_reward, "lookup")
        if name not in self.task["facts"][relation]:
            raise LookupError(f"no {kind} is called {name}")
        return str(self.task["facts"][relation][name])

    def score(self, answer: str) -> float:
        return float(self._gives(words(answer), self.task["answer"]))

    def _gives(self, said: Sequence[str], name: str) -> bool:
        """Whether the words of a reply give `name` as their one answer, alone or in a sentence.

        The name must begin or end the sentence. Names that the look-ups passed through may precede
        it, and the question's subject may follow it. Any other name is a second guess.
        """
        answer = name.casefold()
        if said and said[-1] in ("team", "city"):
            said = said[:-1]
        denials = {"or", "not", "t"}  # the last is what is left of "n't"
        if not said or answer not in (said[0], said[-1]) or denials & set(said):
            return False
        chain = [subject.casefold() for _, subject in self.task.get("lookups", ())]
        position = said.index(answer)
        before, after = set(said[:position]), set(said[position:])
        others = (before - set(chain)) | (after - {answer, *chain[:1]})
        return not others & _NAMES

    def state_key(self) -> str:
        # The directory never changes, so the look-ups made are all that tells states apart.
        return digest(self.task.id, sorted(self.asked))

    @staticmethod
    def answer(task: Mapping[str, Any]) -> str:
        """Give the reference answer, which probes score."""
        return str(task["answer"])

    @staticmethod
    def privileged(task: Mapping[str, Any]) -> str:
        """Describe the look-ups that the task needs, and give its answer."""
        steps = [f"the {relation} of {name}" for relation, name in task["lookups"]]
        return f"Look up {', then '.join(steps)}. The answer is {task['answer']}."

    @staticmethod
    def oracle(task: Mapping[str, Any], messages: Sequence[Message]) -> str:
        """The right next reply, worked out from the conversation alone."""
        asked = max(i for i, message in enumerate(messages) if message.role == "user")
        chain = re.findall(r"(?:the|their|its) (\w+)", messages[asked].content)
        known: list[str] = re.findall(r" of (\w+)", messages[asked].content)
        known += [message.content for message in messages[asked:] if message.role == "tool"]
        if len(known) > len(chain):
            return known[-1]
        return PYTHON_CALLS.write(ToolCall(chain[len(known) - 1], {"name": known[-1]}))


def words(reply: str) -> list[str]:
    """A reply's words in lower case, without punctuation or Markdown marks."""
    return re.findall(r"[^\W_]+", reply.casefold())


def _generate(split: str, index: int, hops: int) -> dict[str, Any]:
    """Generate a task with a new company, so that no answer can be remembered or inferred."""
    rng = random.Random(f"{split}-{index}-{hops}")
    last = rng.choice(["manager", "team", "city"])
    # Only a team has a city. All the hops before the ending go to a manager.
    ending = ["team", "city"] if last == "city" else [last]
    chain = (["manager"] * hops + ending)[-hops:]

    def subjects(names: list[str]) -> list[str]:
        """Keep every fourth name for test questions, so that none is asked in both splits."""
        if split == "test":
            return names[::4]
        return [name for i, name in enumerate(names) if i % 4 != 0]

    def cast(names: list[str], size: int) -> list[str]:
        """Draw `size` names, of which the first may be the subject of a question."""
        first = rng.choice(subjects(names))
        return [first, *rng.sample([name for name in names if name != first], size - 1)]

    people, teams = cast(PEOPLE, hops + 4), cast(TEAMS, 4)
    facts = {
        # A ring: everyone has a manager, and no chain of look-ups meets a person twice.
        "manager": dict(zip(people, people[1:] + people[:1], strict=True)),
        "team": {person: rng.choice(teams) for person in people},
        "city": dict(zip(teams, rng.sample(CITIES, len(teams)), strict=True)),
    }
    answer = subject = teams[0] if chain[0] == "city" else people[0]
    lookups = []
    for relation in chain:
        lookups.append([relation, answer])
        answer = facts[relation][answer]
    return {
        "id": f"{split}-{index}",
        "split": split,
        "hops": hops,
        "question": _question(subject, chain),
        "answer": answer,
        "lookups": lookups,
        "facts": facts,
    }


# None of these names occurs in a task. A small model tends to copy the last example, so that one
# has two hops; otherwise it would hardly ever try a second look-up.
_EXAMPLES = (
    *_example("Ivan", ("manager", "Olga")),
    *_example("Nora", ("team", "Library"), ("city", "Oslo")),
    *_example("Bob", ("manager", "Tina"), ("team", "Retail")),
)
