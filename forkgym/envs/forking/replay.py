"""Rebuild an environment by playing its recorded steps again."""

import copy

from forkgym.core.errors import EnvError, ForkError
from forkgym.envs.forking.forkable import Forkable
from forkgym.envs.forking.replay_log import Assignment, Record
from forkgym.envs.forking.seeds import reseed
from forkgym.envs.maker import Maker
from forkgym.envs.own_state import copy_arguments

_maker = Maker()


async def replay(blank: Forkable, record: Record) -> Forkable:
    """Make a new environment of `blank`'s class and arguments, and play `record` in it.

    Raises `EnvError` if the first observation or any step differs from the record.
    """
    args, kwargs = blank._family.arguments
    kwargs = copy_arguments(type(blank), kwargs)
    env = await _maker.make(lambda: type(blank)(*args, **kwargs), blank.timeout)
    for assignment in record.settings:
        _assign(env, assignment)
    env.spec, env.fork_mode = blank.spec, "replay"
    env._family.source, env._family.tasks = blank._family.source, blank._family.tasks
    env.np_random.bit_generator.state = record.rng_state
    env._record = record.copy()
    env._record.replaying = True
    try:
        first, _ = await env.areset(options={"task": record.task})
        _check_same("the first observation", first, record.first)
        for number, event in enumerate(record.events):
            if isinstance(event, int):
                reseed(env, event)
            elif isinstance(event, Assignment):
                _assign(env, event)
            else:
                action, recorded = event
                step = await env.astep(action)
                _check_same(f"event {number + 1}", step[:4], recorded)  # all but `info`
    except BaseException:
        await env.aclose()
        raise
    env._record = record.copy()
    return env


def _assign(env: Forkable, assignment: Assignment) -> None:
    if assignment.problem:
        raise ForkError(
            f"{type(env).__name__}.{assignment.name} was set from outside, and cannot be copied "
            f"for a replay ({assignment.problem}). Give it to the constructor instead."
        )
    setattr(env, assignment.name, copy.deepcopy(assignment.value))


def _check_same(what: str, found: object, recorded: object) -> None:
    if found != recorded:
        raise EnvError(
            f"The replay diverged at {what}: {recorded!r:.200} became {found!r:.200}. Draw "
            "randomness from self.np_random, and pass outside replies through self.recorded."
        )
