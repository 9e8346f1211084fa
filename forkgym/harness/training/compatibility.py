"""Refuse an algorithm that does not fit its settings or its environment."""

import logging
from collections.abc import Iterator
from functools import partial

from forkgym.algos.conflicts.chosen import is_ours
from forkgym.algos.notes.privileged import reference
from forkgym.algos.parts import (
    CPPO,
    MRT,
    SAO,
    AutoGrowth,
    DCPOCredit,
    GoExplore,
    GraftGrowth,
    LaSeR,
    MRTGrowth,
    NudgeGrowth,
    Overlong,
    PrivilegedNote,
    SearchGrowth,
    SweetRL,
)
from forkgym.algos.shaping.bonuses.counts import Tabular
from forkgym.core.contracts import TEACHER_NEEDS, answer_field_of, needs_of
from forkgym.core.errors import UsageError
from forkgym.core.model_folders import adapter_config
from forkgym.core.protocols import OWN_TEACHERS, Stateful
from forkgym.core.task import Task
from forkgym.engine.settings import place
from forkgym.envs.env import Env
from forkgym.harness.config.schema import NO_ENV, TrainConfig
from forkgym.harness.rollout.guides import has_oracle
from forkgym.harness.tasksets.mix import Mix
from forkgym.harness.tasksets.privileged import privileged
from forkgym.harness.tasksets.reference import reference_answer
from forkgym.harness.tasksets.taskset import TaskSet
from forkgym.harness.training.algorithm import Algorithm, part_names
from forkgym.harness.training.curriculum_fit import misfits

log = logging.getLogger(__name__)


def check_fit(
    algorithm: Algorithm, config: TrainConfig, taskset: TaskSet, tasks: list[Task]
) -> None:
    """Raise `UsageError` if the algorithm does not suit the environment, which must be loaded."""
    if config.agent and algorithm.growth_contract.steers_turns:
        raise UsageError(
            f"An agent runs its own loop, and the growth rule {config.growth['name']!r} steers "
            "single turns. Use a flat recipe, such as --algo graph."
        )
    if "stale_tokens" in algorithm.needs and (config.agent or taskset.seeded):
        raise UsageError(
            f"The growth rule {config.growth['name']!r} plays a task's stored turns again. That "
            "needs an environment with tasks, and no agent that runs its own loop."
        )
    if taskset.fork_mode == "none" and algorithm.growth_contract.forks:
        raise UsageError(
            f"{taskset.kind.__name__} cannot be forked, which the growth rule "
            f"{config.growth['name']!r} needs. Use a flat recipe, such as --algo graph, or set "
            "growth.name=flat."
        )
    for reason in misfits(algorithm, config, taskset):
        raise UsageError(f"The curriculum {config.curriculum['name']!r} {reason}.")
    for kind, part in algorithm.parts.items():
        if taskset.seeded and isinstance(part, DCPOCredit | GoExplore | GraftGrowth):
            raise UsageError(
                f"The {kind} {part_names(config)[kind]!r} remembers tasks, and an environment "
                "without tasks poses a new problem each time."
            )
        if "answer" in needs_of(part):
            for task in tasks:
                reference_answer(taskset, task, answer_field_of(part))
    _check_state_keys(algorithm, config, taskset)
    if isinstance(algorithm.credit, SweetRL):
        for task in tasks:
            algorithm.credit.note(task, partial(privileged, taskset))
    if isinstance(algorithm.growth, NudgeGrowth):
        for task in tasks:
            algorithm.growth.hints_of(task)
    if isinstance(algorithm.note, PrivilegedNote):
        told = partial(privileged, taskset, setting="note.fields")
        for task in tasks:
            reference(task, algorithm.note.fields, told, setting="note.fields")
    loss = algorithm.loss
    corrects = algorithm.loss_contract.correction != "none" or isinstance(loss, CPPO | SAO)
    if (config.staleness or "stale_tokens" in algorithm.needs) and not corrects:
        log.warning("Warning: the loss %r does not correct for stale tokens.", config.loss["name"])
    _warn_of_idle_probes(algorithm, config)
    most = config.episode_tokens
    for shaper in algorithm.shaping.values():
        if not isinstance(shaper, Overlong):
            continue
        free, _ = shaper.span(most)
        if not 0 <= free < most:
            raise UsageError(
                f"The shaper 'overlong' would start at {free:g} tokens, and the budgets allow an "
                f"episode {most}. Change its limit or its buffer."
            )


def _check_state_keys(algorithm: Algorithm, config: TrainConfig, taskset: TaskSet) -> None:
    """Refuse to count state keys that hash the history, by which any new wording is a new state."""
    members = taskset.parts.values() if isinstance(taskset, Mix) else [taskset]
    wrappers = [*config.wrappers, *(each for member in config.mix for each in member.wrappers)]
    causes = [
        f"{member.kind.__name__} has no `state_key`"
        for member in members
        if getattr(member.kind, "state_key", None) is Env.state_key
    ]
    causes += [
        f"the key of {member.kind.__name__} changes with the history"
        for member in members
        if getattr(member.kind, "key_holds_history", False)
    ]
    causes += [
        f"the wrapper {wrapper['name']} makes the key change with the history"
        for wrapper in wrappers
        if wrapper.get("name") in ("rubric", "simulated_user", "turn_limit")
    ]
    if config.context.strategy != "full":
        causes.append(f"the strategy {config.context.strategy!r} puts the context into the key")
    if config.agent:
        causes.append("an agent's calls have no state keys")
    for label, shaper in algorithm.shaping.items():
        if causes and isinstance(shaper, Tabular) and shaper.state == "key":
            raise UsageError(
                f"The shaper {label!r} counts states, and {causes[0]}, so mere talk would "
                f"be paid. To count what the calls return, set shaping.{label}.state=observation."
            )


def _warn_of_idle_probes(algorithm: Algorithm, config: TrainConfig) -> None:
    growth, credit = algorithm.growth, algorithm.credit
    if isinstance(growth, MRTGrowth) and is_ours(credit) and not isinstance(credit, MRT):
        log.warning("Warning: only the credit rule 'mrt' reads the forks of the growth rule 'mrt'.")
    if isinstance(credit, LaSeR) and credit.score_share and credit.score_after >= config.steps:
        log.warning(
            "Warning: the run ends before credit.score_after, so LaSeR's self-score is fitted but "
            "never enters an advantage."
        )


def with_guide_settled(
    algorithm: Algorithm, config: TrainConfig, taskset: TaskSet, tasks: list[Task]
) -> TrainConfig:
    """The config with the oracle as its guide, if it names none and the growth rule can use one."""
    guide = config.guide
    if not _uses_a_guide(algorithm) or guide.endpoint:
        return config
    if guide.source == "auto" and has_oracle(taskset, tasks):
        guide = guide.model_copy(update={"source": "oracle"})
    elif guide.source == "oracle" and not has_oracle(taskset, tasks):
        raise UsageError(f"guide.source: {taskset.kind.__name__} has no `oracle` function.")
    if "guide" in algorithm.needs and guide.source in ("auto", "none"):
        raise UsageError(
            f"The growth rule {config.growth['name']!r} needs a guide. Give the environment an "
            "`oracle`, or set guide.source or guide.endpoint."
        )
    return config.model_copy(update={"guide": guide})


def _uses_a_guide(algorithm: Algorithm) -> bool:
    growth = algorithm.growth
    search = growth.search if isinstance(growth, AutoGrowth) else growth
    return "guide" in algorithm.needs or (isinstance(search, SearchGrowth) and search.guided)


def _unfit_teacher(algorithm: Algorithm, config: TrainConfig) -> Iterator[str]:
    """Yield a message for each reason why the run's teacher cannot do what the parts ask."""
    if "start_as_teacher" in algorithm.needs:
        yield from _unfit_start(algorithm, config)
    elif config.teacher in OWN_TEACHERS and algorithm.note is None:
        yield (
            f"the teacher {config.teacher!r} is the model itself, which knows no more without a "
            f"note. Set note.name, or write ./{config.teacher} for a folder of that name"
        )
    if "teacher_start" in algorithm.needs and "teacher_logits" not in algorithm.needs:
        yield "a part that needs 'teacher_start' must need 'teacher_logits' too"
    is_adapter = config.teacher_model is not None and adapter_config(config.teacher_model)
    if "teacher_start" in algorithm.needs and not is_adapter:
        yield (
            "the teacher is compared with itself without its adapter, so it must be a LoRA adapter "
            "or a run that trained one"
        )
    _, ranks = place()
    if algorithm.keeps_teacher_states and ranks > 1 and config.compute.parallel == "fsdp":
        yield (
            "the whole distribution of the starting model, of a teacher with a note, or of a "
            "teacher's start cannot be read under FSDP. Set compute.parallel=ddp, or use "
            "loss.kl_coef for the first, and otherwise the shaper 'distilled_rl' or 'distill'"
        )


def _unfit_start(algorithm: Algorithm, config: TrainConfig) -> Iterator[str]:
    """Yield the reasons why a part cannot read the starting model's logits as a teacher's."""
    if config.teacher != "start" or algorithm.note is not None:
        yield "a part compares the model with its start, so it needs teacher=start and no note"
    for kind, part in algorithm.parts.items():
        needs = needs_of(part)
        if needs & TEACHER_NEEDS and "start_as_teacher" not in needs:
            yield f"the {kind} needs a teacher that knows more, and another part needs the start"


def missing_inputs(algorithm: Algorithm, config: TrainConfig) -> Iterator[str]:
    """Yield a message for each input that a part needs and lacks, or that nothing would use."""
    shown = "demonstrations" in algorithm.needs
    if algorithm.has_teacher and not config.teacher and "start_as_teacher" not in algorithm.needs:
        yield "distillation needs a model to learn from. Set teacher, or teacher=self with a note"
    if config.teacher and not algorithm.has_teacher:
        yield "no part learns from the teacher. Use --algo distill or gkd, or the shaper 'distill'"
    yield from _unfit_teacher(algorithm, config)
    if (config.demonstrations or config.min_reward is not None) and not shown:
        yield (
            "no part learns from demonstrations, so that setting and min_reward have no effect. "
            "Use forkgym sft or the shaper 'chord'; expert iteration takes credit.min_reward"
        )
    if config.context.summarises and _uses_a_guide(algorithm):
        yield "a guide writes no summaries, which this growth rule would need. Use --algo graph"
    if "peer" in algorithm.needs and config.guide.source in ("auto", "none", "oracle"):
        yield "this growth rule takes its groups from a peer. Set guide.source to the peer's run"
    names_a_guide = config.guide.endpoint or config.guide.source not in ("auto", "none")
    if names_a_guide and not _uses_a_guide(algorithm):
        yield "no part uses the guide. Use --algo auto, search, jump_start, ampo or mintrl"
    remembers = algorithm.credit_contract.critic or isinstance(algorithm.credit, Stateful)
    if config.replay.trees and (remembers or not algorithm.samples):
        yield "replay needs sampled trees, and a credit rule without a critic or a state"
    contract = algorithm.growth_contract
    changes_as_it_grows = isinstance(algorithm.growth, Stateful) and not contract.observe
    if config.ray.workers and (
        contract.whole_batch or changes_as_it_grows or "store" in contract.needs
    ):
        yield "this growth rule needs a whole batch or its own state, which Ray's workers lack"
    if "prober" in algorithm.needs and config.agent:
        yield "an agent builds its own contexts, so a probe cannot know what the model would see"
    if config.staleness and not algorithm.samples:
        yield "staleness has no effect where nothing is sampled"
    if config.env == NO_ENV and algorithm.samples:
        yield f"the recipe {config.algo!r} plays episodes, so it needs --env"
