"""The benchmark's environment. Ray's workers import this, so it must not import torch."""

import forkgym

PROMPT, REPLY, OBSERVATION = 2000, 250, 750
"""In tokens, as in `benchmarks/bookkeeping.py`."""
_LETTERS = 26
_WORD_LENGTH = 4


class LongTalk(forkgym.Env):
    """Answers each reply with random words, each of which is one token, and pays at random."""

    def __init__(self, vocabulary: int) -> None:
        """The words are the first `vocabulary` of `benchmarks.random_models.make_words`."""
        super().__init__()
        self.vocabulary = vocabulary

    async def start(self, task):
        self.turns_left = task["turns"]
        return self._words(PROMPT)

    async def respond(self, reply):
        self.turns_left -= 1
        if self.turns_left:
            return self._words(OBSERVATION)
        self.finish()
        return None

    async def score(self, answer):
        return self.np_random.random()

    def _words(self, count):
        numbers = self.np_random.integers(self.vocabulary, size=(count, 1))
        places = [_LETTERS**power for power in reversed(range(1 + _WORD_LENGTH))]
        characters = (numbers // places % _LETTERS + ord("a")).astype("uint8")
        characters[:, 0] = ord(" ")
        return characters.tobytes().decode()
