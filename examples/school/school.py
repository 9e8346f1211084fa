"""A music school's front desk: four tools, nested arguments, reward for final success only."""

import json
import random
from typing import Literal

from pydantic import BaseModel

import forkgym

NAMES = """Ada Ben Cleo Dev Elsa Finn Gina Hugo Iris Jon Kira Leo Mia Ned Olga Paul Rosa Sam Tara
Uma Vera Will Yara Zoe Amir Beth Carl Dina Eric Faye""".split()
TEACHERS = """Adams Baker Clark Diaz Evans Ford Grant Hayes Ito Jones Khan Lopez Mills Novak Ortiz
Park""".split()
INSTRUMENTS = "piano violin cello flute guitar drums harp trumpet".split()
Day = Literal["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
DAYS = list(Day.__args__)


class Slot(BaseModel):
    day: Day
    hour: int


def make_task(rng, kind):
    names = rng.sample(NAMES, 4)
    instruments = rng.sample(INSTRUMENTS, 4)
    teachers = dict(zip(instruments, rng.sample(TEACHERS, 4), strict=True))
    ids = [f"L{n}" for n in rng.sample(range(10, 100), 4)]
    students = {
        name: {"instrument": instrument, "lesson_id": id}
        for name, instrument, id in zip(names, instruments, ids, strict=True)
    }
    name = rng.choice(names)
    slot = {"day": rng.choice(DAYS), "hour": rng.randint(9, 18)}
    when = f"{slot['day']} at {slot['hour']}:00"
    request = rng.choice(
        {
            "book": [
                f"Book a lesson for {name} on {when}.",
                f"{name} wants an extra lesson on {when}.",
            ],
            "cancel": [f"Cancel {name}'s lesson.", f"{name} is ill. Please cancel the lesson."],
            "who": [f"Who teaches {name}?", f"What is the name of {name}'s teacher?"],
        }[kind]
    )
    return {
        "kind": kind,
        "request": request,
        "student": name,
        "slot": slot,
        "students": students,
        "teachers": teachers,
    }


def make_splits(train=320, test=80):
    rng, rows = random.Random(7), {}
    while len(rows) < train + test:
        task = make_task(rng, ["book", "cancel", "book", "who"][len(rows) % 4])
        rows.setdefault(json.dumps(task, sort_keys=True), task)
    return [
        {**t, "id": f"m{i}", "split": "train" if i < train else "test"}
        for i, t in enumerate(rows.values())
    ]


def call(name, /, **arguments):
    return f"{name}({', '.join(f'{k}={v!r}' for k, v in arguments.items())})"


@forkgym.register("demo/MusicSchool-v0", tasks=make_splits())
class MusicSchool(forkgym.ToolEnv):
    """You run the front desk of a music school. Use the tools, then reply briefly."""

    max_turns = 6

    def start(self, task) -> str:
        self.booked, self.cancelled = [], []
        return task["request"]

    @forkgym.tool
    def get_student(self, name: str) -> dict:
        """A student's instrument and lesson id."""
        if name not in self.task["students"]:
            raise ValueError(f"no student called {name}")
        return self.task["students"][name]

    @forkgym.tool
    def find_teacher(self, instrument: str) -> str:
        """The teacher of an instrument."""
        if instrument not in self.task["teachers"]:
            raise ValueError(f"nobody teaches {instrument}")
        return self.task["teachers"][instrument]

    @forkgym.tool
    def book_lesson(self, student: str, teacher: str, slot: Slot) -> str:
        """Book a lesson with the student's teacher."""
        if student not in self.task["students"] or teacher not in self.task["teachers"].values():
            raise ValueError("unknown student or teacher")
        self.booked.append([student, teacher, slot.model_dump()])
        return "booked"

    @forkgym.tool
    def cancel_lesson(self, lesson_id: str) -> str:
        """Cancel a lesson."""
        ids = {s["lesson_id"] for s in self.task["students"].values()}
        if lesson_id not in ids or lesson_id in self.cancelled:
            raise ValueError(f"no lesson {lesson_id}")
        self.cancelled.append(lesson_id)
        return "cancelled"

    def score(self, answer: str) -> float:
        t = self.task
        student = t["students"][t["student"]]
        teacher = t["teachers"][student["instrument"]]
        booked = [[t["student"], teacher, t["slot"]]] if t["kind"] == "book" else []
        cancelled = [student["lesson_id"]] if t["kind"] == "cancel" else []
        words = "".join(c if c.isalpha() else " " for c in answer).split()
        said = t["kind"] != "who" or set(words) & set(TEACHERS) == {teacher}
        return float(self.booked == booked and self.cancelled == cancelled and said)

    @staticmethod
    def oracle(task, messages):
        student = task["students"][task["student"]]
        teacher = task["teachers"][student["instrument"]]
        find = call("find_teacher", instrument=student["instrument"])
        steps = [call("get_student", name=task["student"])] + {
            "book": [
                find,
                call("book_lesson", student=task["student"], teacher=teacher, slot=task["slot"]),
                "Done.",
            ],
            "cancel": [call("cancel_lesson", lesson_id=student["lesson_id"]), "Done."],
            "who": [find, teacher],
        }[task["kind"]]
        turn = sum(m.role == "assistant" for m in messages)
        return steps[min(turn, len(steps) - 1)]
