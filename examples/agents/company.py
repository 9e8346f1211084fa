"""What all the agents know: the tools' facts, the prompt, and the reward. It needs no forkgym."""

import json

INSTRUCTIONS = (
    "Answer questions about a company. Look facts up with the tools, then reply with one word."
)
RELATIONS = {
    "manager": "The manager of a person.",
    "team": "The team of a person.",
    "city": "The city of a team.",
}
# A small model finds the tools only with worked examples: a question, and its look-ups.
EXAMPLES = {
    "Find the manager of Ivan.": [("manager", "Ivan", "Olga")],
    "Find the team of Nora, then its city.": [
        ("team", "Nora", "Library"),
        ("city", "Library", "Oslo"),
    ],
    "Find the manager of Bob, then their team.": [
        ("manager", "Bob", "Tina"),
        ("team", "Tina", "Retail"),
    ],
}


class Company:
    def __init__(self, task):
        self.task, self.asked = task, set()

    def look_up(self, relation, arguments):
        """A model's mistake is a result, and no exception: a crash would not be scored."""
        name = str(json.loads(arguments).get("name"))
        self.asked.add((relation, name))
        return self.task["facts"].get(relation, {}).get(name, f"Error: no {relation} of {name}")

    def reward(self, answer):
        right = (answer or "").strip().rstrip(".").casefold() == self.task["answer"].casefold()
        needed = self.asked & {tuple(lookup) for lookup in self.task["lookups"]}
        return {"answer": float(right), "lookups": len(needed), "success": right}


SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
