"""Generated questions about invented films, each with the passages that answer it."""

import itertools
import random
from collections.abc import Iterator
from typing import Any

_SYLLABLES = "ba ce di fo gu ha jo ki lu ma ne po ra si tu vo wa xi yo ze".split()
_GIVEN = "Anna Boris Clara David Elena Felix Greta Hugo Irene Jonas Karin Leon".split()
_NOUNS = "Harbour Garden Winter Letter Bridge Orchard Signal Mirror".split()
_ROLES = ("directed", "produced", "written")
_NAMES_OF_A_TASK = 32


def _names(split: str, index: int) -> Iterator[str]:
    """Yield invented names for one task.

    No name occurs in two tasks, so that pooling their passages changes no answer.
    """
    task_number = 2 * index + (1 if split == "test" else 0)
    base = len(_SYLLABLES)
    for count in itertools.count(task_number * _NAMES_OF_A_TASK):
        # Scramble the count one to one, and spell it in four digits that are syllables.
        number = (count * 77_773 + 4_321) % base**4
        syllables = (_SYLLABLES[number // base**place % base] for place in range(4))
        yield "".join(syllables).title() + "n"


def chain_question(split: str, index: int) -> dict[str, Any]:
    """Generate a question with one answer, for `Search`.

    Every second question needs a second search, for a name that the first search finds.
    """
    rng, names = random.Random(f"chain-{split}-{index}"), _names(split, index)
    film, role = next(names), rng.choice(_ROLES[:2])
    crew = {each: (next(names), next(names)) for each in _ROLES[:2]}
    credits = " and ".join(f"{each} by {person}" for each, (person, _) in crew.items())
    passages = [{"title": film, "text": f"A film {credits}."}]
    passages += [{"title": person, "text": f"Born in {town}."} for person, town in crew.values()]
    person, town = crew[role]
    if index % 2:
        asked = {"question": f"Where was the person who {role} {film} born?", "answer": town}
        support = [film, person]
    else:
        asked = {"question": f"Who {role} {film}?", "answer": person}
        support = [film]
    return asked | {"support": support, "passages": passages}


def set_question(split: str, index: int) -> dict[str, Any]:
    """Generate a question for `MultiAnswer`, about the films in which a person had one role.

    The person has other roles in other films, so naming all that a search finds is wrong.
    """
    rng, names = random.Random(f"set-{split}-{index}"), _names(split, index)
    person, role = f"{rng.choice(_GIVEN)} {next(names)}", rng.choice(_ROLES)
    others = [each for each in _ROLES if each != role]
    answers, passages = [], []
    right_credits = [role] * rng.randint(2, 7)
    other_credits = rng.choices(others, k=rng.randint(1, 3))
    for credit in right_credits + other_credits:
        title, alias = next(names), f"The {next(names)} {rng.choice(_NOUNS)}"
        text = f"A film of {rng.randint(1950, 2020)}, also called {alias}, {credit} by {person}."
        passages.append({"title": title, "text": text})
        if credit == role:
            answers.append([title, alias])
    return {
        "question": f"Which films were {role} by {person}?",
        "answers": answers,
        "passages": passages,
    }
