"""Where settings come from. Later ones win: a trained run, a config file, flags or arguments."""

import json
import logging
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forkgym.algos.recipes import PARTS, SUPERVISED
from forkgym.core.errors import UsageError, describe
from forkgym.core.models import adapter_config, loading
from forkgym.core.settings import checked
from forkgym.envs.registry import registered
from forkgym.harness import checkpoints
from forkgym.harness.config import AGENT_ENV, MIX, NO_ENV, Budgets, EvalConfig, TrainConfig
from forkgym.harness.values import (
    OBJECT,
    File,
    Values,
    gathered,
    merged,
    object_name,
    read_config,
    with_nones,
)

log = logging.getLogger(__name__)

VALIDATION_TASKS = "validation_tasks.jsonl"
AGENT = "agent.json"
"""In an exported model, how it was prompted and sampled."""

_OF_A_RECIPE = {*PARTS, "algo", "shaping", "teacher", "steps", "epochs", "tasks_per_step", "out"}
_OF_A_RECIPE |= {"token_limit", "tokens_per_task", "staleness"}
_INHERITED = (*Budgets.model_fields.keys() - {"concurrency"}, "chat", "seed")


def train_config(file: File | None, given: Mapping[str, Any]) -> tuple[TrainConfig, Values]:
    """The config, and by key the Python objects that it only describes."""
    return _training(read_config(file) if file else {}, given)


def _training(stored: Values, given: Mapping[str, Any]) -> tuple[TrainConfig, Values]:
    if given.get("algo") not in (
        None,
        stored.get("algo", TrainConfig.model_fields["algo"].default),
    ):
        stored = _without_named_parts(stored, given["algo"])
    if given.get("steps") is not None or given.get("epochs") is not None:
        stored = {key: value for key, value in stored.items() if key not in ("steps", "epochs")}
    values, objects = gathered(stored, given)
    if values.get("base_url") or _starts_vllm(values):
        values.setdefault("backend", "vllm")
    if values.get("algo") in SUPERVISED:
        values = (
            {"tasks_per_step": 16}
            | ({} if values.keys() & {"mix", "agent"} else {"env": NO_ENV})
            | values
        )
        values = ({} if "steps" in values else {"epochs": 1}) | values
    values = _with_model_found(_with_model_found(values), "teacher")
    return _with_adapters_shape(checked(TrainConfig, values)), objects


def sft_config(file: File | None, given: Mapping[str, Any]) -> tuple[TrainConfig, Values]:
    """Of a config that names a recipe for reinforcement learning, it takes the rest."""
    stored = read_config(file) if file else {}
    # Without a recipe's name, it may be a config for the default one.
    is_rl = stored.keys() & _OF_A_RECIPE - {"steps", "epochs", "tasks_per_step", "out"}
    if is_rl and stored.get("algo") not in SUPERVISED:
        log.warning(
            'The config has %s and no algo = "sft", so its recipe, length and `out` are unused.',
            f"algo = {stored['algo']!r}" if "algo" in stored else min(is_rl),
        )
        stored = {key: value for key, value in stored.items() if key not in _OF_A_RECIPE}
    if (algo := given.get("algo") or stored.get("algo", "sft")) not in SUPERVISED:
        raise UsageError(
            f"sft takes the recipes {' and '.join(SUPERVISED)}. For {algo!r}, use train."
        )
    return _training({"algo": "sft"} | stored, given)


def _without_named_parts(stored: Values, algo: str) -> Values:
    """Or the run would bear the recipe's name and use the file's parts."""

    def named(sections: Values) -> list[str]:
        return [key for key, own in sections.items() if isinstance(own, dict) and "name" in own]

    kinds = [kind for kind in named(stored) if kind in PARTS and kind != "curriculum"]
    labels = named(stored.get("shaping", {}))
    if kinds or labels:
        log.warning("The recipe %s replaces the file's %s.", algo, ", ".join(kinds + labels))
    cued = "growth" in kinds and "cue" in stored["growth"]
    kept = {key: own for key, own in stored.items() if key not in kinds + ["cue"] * cued}
    return kept | {
        "shaping": {k: v for k, v in stored.get("shaping", {}).items() if k not in labels}
    }


def eval_config(stored: Values, given: Mapping[str, Any]) -> tuple[EvalConfig, Values]:
    """`stored` is what a config file holds."""
    stored = dict(stored)
    held_out = "eval_data" in stored
    # A training config can be evaluated as it is, on its held-out file and into a new folder.
    if (
        training_keys := stored.keys()
        & TrainConfig.model_fields.keys() - EvalConfig.model_fields.keys()
    ):
        if "out" in stored and given.get("out") is None:
            log.warning(
                "The config is for training, by its %s, so its `out` is not used.",
                min(training_keys),
            )
        if held_out:
            stored["data"] = stored["eval_data"]
        stored = {k: v for k, v in stored.items() if k not in {*training_keys, "out"}}
    values, objects = gathered(stored, given)
    if values.get("base_url"):
        values.setdefault("backend", "openai")
    elif _starts_vllm(values):
        values.setdefault("backend", "vllm")
    if isinstance(model := values.get("model"), str) and (run := checkpoints.run_of(Path(model))):
        if training_keys and not held_out and given.get("data") is None:
            values.pop("data", None)  # the training rows; the run knows which it held out
        values = merged(_inherited(run, values), values)
        if values.get("data") == str(run / VALIDATION_TASKS):
            values.pop("columns", None)  # those rows were stored after the renaming
    elif isinstance(model, str) and os.path.isfile(agent := os.path.join(model, AGENT)):
        with loading(model):
            exported = json.loads(Path(agent).read_bytes())
            trained = with_nones(exported["environment"])
            is_same = _is_same_env(values.get("env"), trained["env"])
            values = merged(exported["settings"] | (trained if is_same else {}), values)
    if (training_keys or "data" not in stored) and not held_out and given.get("data") is None:
        objects["training_data"] = True
    return checked(EvalConfig, _with_model_found(values)), objects


def _starts_vllm(values: Values) -> bool:
    return isinstance(own := values.get("vllm"), dict) and bool(own.get("start"))


def _with_model_found(values: Values, key: str = "model") -> Values:
    """A run folder, or a link such as `best`, stands for one checkpoint, which is recorded."""
    model = values.get(key)
    if not isinstance(model, str) or not (run := checkpoints.run_of(Path(model))):
        return values
    folder = checkpoints.latest(run) if run.samefile(model) else Path(model).resolve()
    if folder is None:
        raise UsageError(f"{model} has no checkpoint.")
    if values.get("backend") == "openai":
        raise UsageError("A chat endpoint cannot load a checkpoint. Give --backend vllm.")
    return values | {key: str(folder)}


def _with_adapters_shape(config: TrainConfig) -> TrainConfig:
    """Training goes on with an adapter as it is, so the LoRA settings are the adapter's."""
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
        if wanted and (tuple(sorted(wanted)) if key == "lora_modules" else wanted) != shape[key]:
            raise UsageError(f"learner.{key} cannot change: the adapter has {shape[key]!r}.")
    return config.model_copy(update={"learner": config.learner.model_copy(update=shape)})


def _inherited(run: Path, values: Values) -> Values:
    """A trained model is evaluated as it was trained, unless told otherwise."""
    try:
        trained = with_nones(tomllib.loads((run / "config.toml").read_text("utf-8")))
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read the config of {run}: {describe(error)}") from None
    inherited = {key: trained[key] for key in _INHERITED if key in trained}
    inherited["compute"] = {"dtype": trained["compute"]["dtype"]}
    if (temperature := trained.get("validation", {}).get("temperature")) is not None:
        inherited["sampling"]["temperature"] = temperature
    env, source = trained["env"], trained["record"].get("env_source")
    if "agent" in values:
        inherited = {key: own for key, own in inherited.items() if key not in ("context", "cue")}
    wanted = AGENT_ENV if "agent" in values else values.get("env", env)
    if env == NO_ENV or not any(_is_same_env(wanted, name) for name in (env, source)):
        return inherited
    if env == AGENT_ENV:
        inherited["agent_timeout"] = trained["agent_timeout"]
        if "agent" not in values:
            # A command is run only where the user has typed it.
            if not source:
                raise UsageError(f"{run} was trained with an agent. Give --agent again.")
            inherited["agent"] = source
        source = None
    if values.get("mix") and _mixed_tasks(values) != _mixed_tasks(trained):
        return inherited | {"wrappers": trained.get("wrappers", []) if env == MIX else []}
    if "env" not in values and env.startswith(OBJECT) and not source:
        raise UsageError(f"{run} was trained on a Python object. Give the environment again.")
    inherited |= {
        "env": env if env in registered else source or env,
        "env_args": trained["env_args"],
        "mix": trained.get("mix", []),
        "wrappers": trained.get("wrappers", []),
    }
    # The environment's own tasks may depend on its arguments.
    same_tasks = "data" in trained or trained["env_args"] == trained["env_args"] | values.get(
        "env_args", {}
    )
    if "split" not in values and same_tasks and (run / VALIDATION_TASKS).is_file():
        inherited["data"] = str(run / VALIDATION_TASKS)
    elif "data" in trained and "data" not in values:
        if trained["data"].startswith(OBJECT):
            raise UsageError(f"{run} was trained on rows made in Python. Give the data again.")
        inherited["data"] = trained["data"]
    if "data" in inherited or "data" in values:
        inherited["columns"] = trained.get("columns", {})
    return inherited


def _is_same_env(given: object, trained: str | None) -> bool:
    """A class that is given as an object is known only by its name."""
    if not trained:
        return False
    kind = registered.get(trained)
    return given in (trained, object_name(kind) if kind else OBJECT + trained.rpartition(":")[2])


def _mixed_tasks(values: Values) -> object:
    """All that decides which tasks a mix has."""
    if not isinstance(mix := values.get("mix", []), list):
        return mix
    keys = ("env", "name", "env_args", "data", "eval_data", "columns")
    return [[m.get(key) or None for key in keys] if isinstance(m, dict) else m for m in mix]
