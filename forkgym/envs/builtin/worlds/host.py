"""The program in an engine's process: `host.py NAME` answers calls, one JSON line each.

It is run by its path and imports nothing of forkgym, so that it starts quickly.
"""

import functools
import importlib
import json
import os
import re
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

Moment = dict[str, Any]
"""The fields of `world.Moment`."""


class SettingError(Exception):
    """An error in the user's settings, as opposed to a failure of the engine."""


class Game:
    """A game that the `textworld` package runs, as it does for both TextWorld and ALFWorld."""

    game: Any = None

    def step(self, command: str) -> Moment:
        self.state, _, is_over = self.game.step(command)
        return self.moment(bool(is_over))

    def moment(self, is_over: bool = False) -> Moment:
        return {
            "text": self.state.feedback,
            "progress": float(self.state["won"]),
            "is_over": is_over,
            "is_won": bool(self.state["won"]),
            "commands": sorted(self.state["admissible_commands"]),
            "facts": sorted(map(str, self.state["facts"])),
        }

    def wanted(self, **more: bool) -> Any:
        """Build the request for the information that `textworld` must report with each state."""
        import textworld

        return textworld.EnvInfos(won=True, facts=True, admissible_commands=True, **more)


class TextWorld(Game):
    def make(self, path: str, seed: int, rooms: int, objects: int, quest_length: int) -> None:
        """Generate and compile a game at `path`, unless another process has done so."""
        import filelock
        import textworld

        folder = Path(path).parent
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_suffix(".lock")):
            if folder.exists():
                return
            options = textworld.GameOptions()
            options.seeds, options.quest_length = seed, quest_length
            options.nb_rooms, options.nb_objects = rooms, objects
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                options.path = str(Path(scratch, "made", Path(path).name))
                textworld.make(options)
                Path(scratch, "made").rename(folder)

    def start(self, path: str) -> Moment:
        import textworld

        if self.game is not None:
            self.game.close()
        self.game = textworld.start(path, self.wanted(verbs=True, objective=True, description=True))
        self.state = self.game.reset()
        # The first text leaves out the game's title, which is drawn in dollar signs.
        text = f"{self.state['objective']}\n\n{self.state['description'].strip()}"
        return self.moment() | {"text": text}

    def step(self, command: str) -> Moment:
        words, verbs = command.split(), sorted(self.state["verbs"])
        # The interpreter's own commands, such as `save` and `script`, would write files.
        is_game_verb = words[0] in verbs
        is_several = "," in command or "then" in words
        # What a pronoun stands for is state that no fact shows.
        has_pronoun = "it" in words or "them" in words
        if not is_game_verb or is_several or has_pronoun:
            text = f"Give one command that names its objects, with one of: {', '.join(verbs)}."
            return self.moment() | {"text": text}
        moment = super().step(command)
        # The status line counts moves, which would make equal states look different.
        return moment | {"text": re.sub(r"(?s)\n>.*", "", moment["text"])}


class ALFWorld(Game):
    def __init__(self) -> None:
        import textworld
        from alfworld.agents.environment.alfred_tw_env import AlfredDemangler

        fast_downward: Any = importlib.import_module("fast_downward")
        # Cache the translation of a game for the planner. It takes most of a start, and textworld
        # does it four times: to load and to reset, each also in an optimised form for unused plans.
        translate = functools.lru_cache(8)(fast_downward.pddl2sas)
        fast_downward.pddl2sas = lambda domain, problem, **_: translate(domain, problem)
        # One environment plays all games: each new one would load a copy of the planner's library,
        # and never free it.
        self.game = AlfredDemangler(textworld.envs.PddlEnv(self.wanted()), shuffle=False)

    def start(self, path: str) -> Moment:
        self.game.load(path)
        self.state = self.game.reset()
        return self.moment()

    def walkthrough(self, path: str) -> list[str]:
        """The game's walkthrough, with names where some games have the planner's ids."""
        self.game.load(path)
        planner = self.game.unwrapped
        names = {id: info.name for id, info in planner._entity_infos.items() if "_bar_" in id}
        commands = planner.walkthrough or ()
        return [" ".join(names.get(word, word) for word in each.split()) for each in commands]


class ScienceWorld:
    # The simulator keeps objects in sets, ordered by Java's random identity hashes. That order
    # decides what is seen and what happens, so a replay is exact only if the hashes are constant.
    EXACT = "-XX:+UnlockExperimentalVMOptions -XX:hashCode=2"
    SMALL = "-XX:+UseSerialGC -Xms64m -XX:-UsePerfData"

    def __init__(self) -> None:
        from scienceworld import ScienceWorldEnv

        given = os.environ.get("JAVA_TOOL_OPTIONS", "")
        os.environ["JAVA_TOOL_OPTIONS"] = f"{given} {self.EXACT} {self.SMALL}"
        _require_java_token()
        self.simulator = ScienceWorldEnv()
        self.server = self.simulator.server
        signal.signal(signal.SIGTERM, self.end)

    def end(self, *_: object) -> None:
        """Kill Java, which may be hung and must not outlive this process, and then exit."""
        java = self.simulator._gateway.java_process
        java.kill()
        java.wait()
        os._exit(0)

    def kinds(self) -> list[str]:
        return list(self.simulator.get_task_names())

    def variations(self, kind: str, simplifications: str) -> dict[str, list[int]]:
        self.load(kind, 0, simplifications)
        splits = ("train", "dev", "test")
        return {split: getattr(self.simulator, f"get_variations_{split}")() for split in splits}

    def walkthrough(self, kind: str, variation: int, simplifications: str) -> list[str]:
        self.load(kind, variation, simplifications, gold=True)
        return list(self.simulator.get_gold_action_sequence())

    def load(self, kind: str, variation: int, simplifications: str, gold: bool = False) -> None:
        try:
            self.simulator.load(kind, variation, simplifications, generateGoldPath=gold)
        except ValueError as error:
            raise SettingError(error) from None
        # Left alone, this problem would be the simulator's reply to every command.
        if problem := self.server.errorStr():
            raise SettingError(problem)

    def start(self, kind: str, variation: int, simplifications: str) -> Moment:
        self.load(kind, variation, simplifications)
        moment = self.step("look around")
        forms = [form for form in self.simulator.get_possible_actions() if form != "reset task"]
        parts = self.simulator.get_task_description(), moment["text"]
        text = "\n\n".join([*parts, f"Commands have the forms: {'; '.join(forms)}"])
        return moment | {"text": text}

    def step(self, command: str) -> Moment:
        if "reset" in command.split():  # it would start again inside the episode
            text = "That command is not available."
        else:
            # The package's own `step` also lists every valid command, which takes far longer.
            text = self.server.step(command)
        # Without this check, a breakdown would pass for a failed task.
        if self.server.agentInterface().get().isInErrorState():
            raise RuntimeError(f"the simulator broke down: {text}")
        score = round(100 * self.server.getScore())
        if score >= 0:  # a failed task scores -100, and keeps the progress that it had made
            self.progress = score / 100
        is_over = score < 0 or bool(self.server.getCompleted())
        is_won = is_over and score == 100
        return {"text": text, "progress": self.progress, "is_over": is_over, "is_won": is_won}


def _require_java_token() -> None:
    """Have ScienceWorld's two Py4J servers, the one in Java and the one here, ask for a token.

    Any user of the machine could otherwise run code through them. The package has no setting for
    this, so the names by which it calls Py4J are replaced.
    """
    package: Any = importlib.import_module("scienceworld.scienceworld")
    py4j = importlib.import_module("py4j.java_gateway")

    def launch_gateway(**options: Any) -> tuple[int, Any]:
        port, token, process = py4j.launch_gateway(enable_auth=True, **options)
        for name in ("GatewayParameters", "CallbackServerParameters"):
            setattr(package, name, functools.partial(getattr(py4j, name), auth_token=token))
        return port, process

    package.launch_gateway = launch_gateway


def serve(name: str) -> None:
    """Answer calls to the engine class `name` from standard input, until the input ends."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what the engines print goes to stderr, so that it cannot mix with the answers
    engine = None
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            engine = engine or globals()[name]()
            answer = {"value": getattr(engine, method)(*arguments)}
        except SettingError as error:
            answer = {"refusal": str(error)}
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer), file=answers, flush=True)
    signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    serve(sys.argv[1])
