"""Merge and check settings. Later sources win: a trained run, a file, flags or arguments."""

import contextlib
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from forkgym.algos.parts import PARTS
from forkgym.algos.recipes import AUTO, RECIPES, SUPERVISED, TEACHERS
from forkgym.core.errors import UsageError
from forkgym.core.llm_client.makers import CHAT_BACKENDS
from forkgym.core.model_folders import adapter_config
from forkgym.core.protocols import OWN_TEACHERS
from forkgym.core.settings import checked
from forkgym.harness.config import by_name
from forkgym.harness.config.config_file import read_config
from forkgym.harness.config.objects import LiveObjects, gathered
from forkgym.harness.config.schema import NO_ENV, EvalConfig, TrainConfig
from forkgym.harness.config.secret_settings import accept_secrets
from forkgym.harness.config.values import File, Values, deep_merge
from forkgym.harness.runs import checkpoints, inherited_settings, lineage
from forkgym.harness.runs.folder import HELD_OUT_FILES, StoredRun
from forkgym.harness.runs.former_budgets import with_former_budgets

log = logging.getLogger(__name__)

_OF_A_RECIPE = {*PARTS, "algo", "shaping", "teacher", "steps", "epochs", "tasks_per_step", "out"}
_OF_A_RECIPE |= {"token_limit", "tokens_per_task", "staleness", "warm_start", "guide", "replay"}
_OF_A_RECIPE |= {"stages", "patience"}


def train_config(file: File | None, given: Mapping[str, Any]) -> tuple[TrainConfig, LiveObjects]:
    """Check a training run's settings, and return them with the Python objects among them."""
    return _training(read_config(file) if file else {}, given)


def _training(stored: Values, given: Mapping[str, Any]) -> tuple[TrainConfig, LiveObjects]:
    stored_algo = stored.get("algo", TrainConfig.model_fields["algo"].default)
    if given.get("algo") not in (None, stored_algo):
        stored = _without_named_parts(stored, given["algo"])
    stored = _without_replaced_length(stored, given)
    stored_warm, given_warm = stored.get("warm_start"), given.get("warm_start")
    if isinstance(stored_warm, Mapping) and isinstance(given_warm, Mapping):
        stored = stored | {"warm_start": _without_replaced_length(stored_warm, given_warm)}
    values, objects = gathered(stored, given)
    if "benchmark" in values:
        values = by_name.for_training(values)
    if values.get("base_url") or _starts_vllm(values):
        values.setdefault("backend", "vllm")
    values.setdefault("algo", _default_recipe(values))
    if values["algo"] in SUPERVISED:
        values = _supervised_defaults(values) | values
    if isinstance(values["algo"], str) and values["algo"] in TEACHERS:
        values.setdefault("teacher", TEACHERS[values["algo"]])
    values = with_model_found(values)
    if values.get("teacher") not in OWN_TEACHERS:
        values = with_model_found(values, "teacher")
    accept_secrets(values)
    return _with_adapters_shape(with_former_budgets(checked(TrainConfig, values))), objects


def _default_recipe(values: Values) -> str:
    """The recipe of a config that names none.

    A run that is resumed keeps its own. Settings for parts, such as `growth.episodes`, are for
    those of `graph`, since `auto` chooses its parts itself. Summaries are learnt by comparing
    them, which a search does not.
    """
    if isinstance(values.get("out"), str):
        with contextlib.suppress(UsageError):  # there is no run yet, or resuming says what is wrong
            if StoredRun.open(values["out"]).config.get("algo") == "graph":
                return "graph"
    parts = ("growth", "credit", "loss", "schedule", "shaping", "curriculum")
    changes_parts = (*parts, "teacher", "note", "staleness", "stages")
    context = values.get("context")
    summarises = isinstance(context, Mapping) and context.get("strategy") == "summary"
    return "graph" if summarises or any(map(values.get, changes_parts)) else AUTO


def _supervised_defaults(values: Values) -> Values:
    """The defaults of a supervised run that has these settings."""
    defaults: Values = {}
    if "steps" not in values:
        defaults["epochs"] = 1
    defaults["tasks_per_step"] = 16
    if "mix" not in values and "agent" not in values:
        defaults["env"] = NO_ENV
    return defaults


def _without_replaced_length(stored: Mapping[str, Any], given: Mapping[str, Any]) -> Values:
    """The file's settings, without `steps` and `epochs` if the user has given either."""
    if given.get("steps") is None and given.get("epochs") is None:
        return dict(stored)
    return {key: value for key, value in stored.items() if key not in ("steps", "epochs")}


def sft_config(file: File | None, given: Mapping[str, Any]) -> tuple[TrainConfig, LiveObjects]:
    """Like `train_config`, for a supervised run.

    If the file is written for reinforcement learning, its recipe, length and `out` are ignored.
    """
    stored = read_config(file) if file else {}
    # Without a recipe's name, it may be a config for the default one.
    only_for_rl = _OF_A_RECIPE - {"steps", "epochs", "tasks_per_step", "out"}
    rl_keys = stored.keys() & only_for_rl
    if rl_keys and stored.get("algo") not in SUPERVISED:
        log.warning(
            'The config has %s and no algo = "sft", so its recipe, length and `out` are unused.',
            f"algo = {stored['algo']!r}" if "algo" in stored else min(rl_keys),
        )
        stored = {key: value for key, value in stored.items() if key not in _OF_A_RECIPE}
    algo = given.get("algo") or stored.get("algo", "sft")
    if algo not in SUPERVISED:
        raise UsageError(f"sft takes the recipes {', '.join(SUPERVISED)}. For {algo!r}, use train.")
    return _training({"algo": "sft"} | stored, given)


def _without_named_parts(stored: Values, algo: str) -> Values:
    """Drop the parts and shapers that the file names, when the user asks for another recipe.

    The run would otherwise bear the recipe's name but use the file's parts. A curriculum stays,
    unless either recipe has one of its own.
    """

    def named(sections: Values) -> list[str]:
        return [key for key, own in sections.items() if isinstance(own, dict) and "name" in own]

    kinds = [kind for kind in named(stored) if kind in PARTS]
    recipes = (RECIPES.get(str(name), {}) for name in (algo, stored.get("algo")))
    if not any("curriculum" in recipe for recipe in recipes):
        kinds = [kind for kind in kinds if kind != "curriculum"]
    labels = named(stored.get("shaping", {}))
    if kinds or labels:
        log.warning("The recipe %s replaces the file's %s.", algo, ", ".join(kinds + labels))
    dropped = set(kinds)
    if "note" in kinds and stored.get("teacher") in OWN_TEACHERS:
        dropped.add("teacher")  # without the note, it has nothing to teach
    if stored.get("algo") == AUTO:  # or a baseline would get the help that it is compared with
        dropped |= {"guide", "replay", "patience"}
    if "growth" in kinds and "cue" in stored["growth"]:
        dropped.add("cue")  # the run's cue was that growth rule's
    kept = {key: own for key, own in stored.items() if key not in dropped}
    return kept | {
        "shaping": {k: v for k, v in stored.get("shaping", {}).items() if k not in labels}
    }


class Evaluation(NamedTuple):
    """One evaluation, as the user asked for it."""

    config: EvalConfig
    objects: LiveObjects


def eval_config(stored: Values, given: Mapping[str, Any]) -> Evaluation:
    """Check an evaluation's settings: those `given` by the user over those `stored` in a file."""
    written, stored = stored, dict(stored)
    held_out = "eval_data" in stored
    # A training config can be evaluated as it is, on its held-out file and into a new folder.
    only_for_training = TrainConfig.model_fields.keys() - EvalConfig.model_fields.keys()
    training_keys = stored.keys() & only_for_training
    if training_keys:
        if "out" in stored and given.get("out") is None:
            log.warning(
                "The config is for training, by its %s, so its `out` is not used.",
                min(training_keys),
            )
        if held_out:
            stored["data"] = stored["eval_data"]
        if isinstance(own := stored.get("validation"), dict) and "temperature" in own:
            stored = deep_merge(stored, {"sampling": {"temperature": own["temperature"]}})
        stored = {k: v for k, v in stored.items() if k not in {*training_keys, "out"}}
    values, objects = gathered(stored, given)
    if values.get("base_url"):
        values.setdefault("backend", "openai")
    elif _starts_vllm(values):
        values.setdefault("backend", "vllm")
    if "benchmark" in values:
        if training_keys and not held_out and given.get("data") is None:
            values = by_name.without_training_data(values)
        return Evaluation(_benchmark_config(values), objects)
    names_own_data = held_out or given.get("data") is not None
    if not training_keys and "data" in stored:
        names_own_data = True
    asked_holdout = values.get("holdout")
    model = values.get("model")
    run = checkpoints.run_of(Path(model)) if isinstance(model, str) else None
    if run:
        # The run knows which of the training rows it held out, unless it had another environment.
        training_data = None if names_own_data else values.pop("data", None)
        values = inherited_settings.under_run(run, values)
        if training_data is not None:
            values.setdefault("data", training_data)
    elif isinstance(model, str) and os.path.isfile(os.path.join(model, inherited_settings.AGENT)):
        values = inherited_settings.under_export(Path(model), values)
    accept_secrets(values)
    are_chosen = "split" in values or os.path.basename(str(values.get("data"))) in HELD_OUT_FILES
    if are_chosen or (names_own_data and asked_holdout is None):
        values.pop("holdout", None)
    elif training_keys and not names_own_data:
        values = deep_merge({"holdout": _holdout_of(written)}, values)
    return Evaluation(checked(EvalConfig, with_model_found(values)), objects)


def _benchmark_config(values: Values) -> EvalConfig:
    """An evaluation by name. A trained model brings its way of chatting, and not its budgets."""
    names_split = "split" in values
    values = by_name.for_evaluation(values)
    if isinstance(model := values.get("model"), str):
        # An official set may hold the training split, as those of τ²-bench do.
        weights = with_model_found(values)["model"]
        is_trained_on_it = values["benchmark"] in lineage.benchmarks_behind(weights)
        if is_trained_on_it and values.get("split") == "all" and not names_split:
            values["split"] = "test"
        values = inherited_settings.under_chat_of(Path(model), values)
    accept_secrets(values)
    return checked(EvalConfig, with_model_found(values))


def _holdout_of(training: Values) -> Values:
    """The settings by which a training config holds tasks out, whatever an evaluation's seed is."""
    model = str(with_model_found(training).get("model"))
    holdout = {"seed": lineage.holdout_seed(model, training.get("seed", 0))}
    validation = training.get("validation")
    if isinstance(validation, dict) and "tasks" in validation:
        holdout["tasks"] = validation["tasks"]
    return holdout


def _starts_vllm(values: Values) -> bool:
    return isinstance(own := values.get("vllm"), dict) and bool(own.get("start"))


def with_model_found(values: Values, key: str = "model") -> Values:
    """Replace a run folder, or a link such as `best`, by the checkpoint that it now stands for.

    The run then records exactly which weights it used.
    """
    model = values.get(key)
    if not isinstance(model, str) or not (run := checkpoints.run_of(Path(model))):
        return values
    folder = checkpoints.named_by(Path(model), run)
    if folder is None:
        raise UsageError(f"{model} has no checkpoint.")
    if str(values.get("backend")) in CHAT_BACKENDS:
        raise UsageError("A chat endpoint cannot load a checkpoint. Give --backend vllm.")
    return values | {key: str(folder)}


def _with_adapters_shape(config: TrainConfig) -> TrainConfig:
    """If the model is a LoRA adapter, take its rank, alpha and modules, which cannot change."""
    if not config.learner.lora_rank or not (adapter := adapter_config(config.model)):
        return config
    modules = adapter.get("target_modules") or ()
    shape = {
        "lora_rank": adapter.get("r"),
        "lora_alpha": adapter.get("lora_alpha"),
        "lora_modules": (modules,) if isinstance(modules, str) else tuple(sorted(modules)),
    }
    for key in shape.keys() & config.learner.model_fields_set:
        wanted = getattr(config.learner, key)
        if not wanted:
            continue
        if key == "lora_modules":
            wanted = tuple(sorted(wanted))
        if wanted != shape[key]:
            raise UsageError(f"learner.{key} cannot change: the adapter has {shape[key]!r}.")
    return config.model_copy(update={"learner": config.learner.model_copy(update=shape)})
