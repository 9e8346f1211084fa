"""The environment of the runs beside it, which hold a hash of this file."""

import forkgym


class Ascii(forkgym.Env):
    """Say two letters."""

    def load_tasks(self):
        return [{"id": number, "prompt": f"Go {number}"} for number in range(10)]

    def start(self, task):
        self.said = ""
        return task["prompt"]

    def respond(self, message):
        self.said += message.content[:1] or " "
        if len(self.said) == 2:
            self.finish(self.said)
        return "Again"

    def score(self, answer):
        return sum(letter.isascii() for letter in answer) / 2
