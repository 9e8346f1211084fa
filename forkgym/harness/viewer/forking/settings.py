"""The settings of a branch: its run's, with the model that the user has chosen.

Nothing here imports or runs what a run names.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from forkgym.core.errors import UsageError, suggest
from forkgym.core.llm_client.makers import CHAT_BACKENDS, ChatBackend
from forkgym.core.redaction import remember_secrets
from forkgym.core.settings import Settings, checked
from forkgym.core.tree import Tree
from forkgym.envs.data.rows import is_hub
from forkgym.harness.backends.backend import ORACLE
from forkgym.harness.config.paths import with_absolute_paths
from forkgym.harness.config.schema import RunConfig
from forkgym.harness.config.secret_settings import accept_secrets
from forkgym.harness.config.values import OBJECT, Values, deep_merge, with_nones
from forkgym.harness.rescore.differences import Noise
from forkgym.harness.rescore.settings import OF_THE_ENVIRONMENT, replay_settings
from forkgym.harness.resolve import with_model_found
from forkgym.harness.runs import checkpoints, inherited_settings, trust
from forkgym.harness.runs.folder import WARM_START, StoredRun

_OF_THIS_MACHINE = ("compute", "max_context")
_OF_THE_MODEL = ("model", "backend", "base_url", "server", "vllm", "compute")
_OWN_MODEL = "model"
"""The name of the run's own model among its checkpoints' names."""


@dataclass(frozen=True)
class ForkOptions:
    """What `forkgym view --fork` was given. The flags mean what they do in `forkgym rescore`."""

    given: Mapping[str, Any] = field(default_factory=dict)
    trust: bool = False
    ignore: Sequence[str] = ()
    repeat_effects: bool = False

    def __post_init__(self) -> None:
        Noise(self.ignore)  # which refuses a bad pattern
        remember_secrets(self.given)
        allowed = (*OF_THE_ENVIRONMENT, *_OF_THIS_MACHINE)
        for key in self.given:
            if key not in allowed:
                raise UsageError(f"A branch keeps its run's {key}. {suggest(key, allowed)}")


class ModelChoice(Settings):
    """Who samples a branch."""

    source: Literal["run", "folder", "endpoint"]
    name: str = Field(min_length=1)
    """One of `own_models`, a model's folder or id, or an endpoint's name for its model."""
    temperature: float = Field(ge=0)
    backend: ChatBackend = "openai"
    base_url: str | None = None
    api_key_env: str | None = None


def own_models(run: StoredRun) -> dict[str, str]:
    """The labels of a run's checkpoints and of its model, by their names, the latest first."""
    models = {}
    for folder, title in ((run.folder, "Checkpoint"), (run.folder / WARM_START, "Warm start")):
        for step in reversed(checkpoints.steps(folder)):
            name = checkpoints.folder_of(folder, step).relative_to(run.folder).as_posix()
            models[name] = f"{title} of step {step}"
    model = str(run.config["model"])
    if not model.startswith(OBJECT):
        label = _with_address(model, run.config["backend"], run.config.get("base_url"))
        models[_OWN_MODEL] = f"{label}, before training" if run.kind == "train" else label
    return models


def _with_address(model: str, backend: str, base_url: str | None) -> str:
    """A model's short name, with the address of its chat endpoint if it has one."""
    if base_url and backend in CHAT_BACKENDS:
        return f"{_short(model)} at {base_url}"
    return _short(model)


def _short(model: str) -> str:
    """A model's id, or the end of its folder's path."""
    path = Path(model)
    if not path.is_absolute():
        return model
    return "/".join(path.parts[-3:]) if path.parent.name == "checkpoints" else path.name


def environment_settings(run: StoredRun, set_name: str, options: ForkOptions) -> Values:
    """A run's settings without its model. Raises `UsageError` if its environment cannot be made."""
    given = {key: value for key, value in options.given.items() if key in OF_THE_ENVIRONMENT}
    env = str(run.config["record"].get("env_source") or run.config["env"])
    if env.startswith(OBJECT) and "env" not in given:
        raise UsageError(
            f"The environment was the Python object {env.removeprefix(OBJECT)}. Start the viewer "
            "with --fork --env FILE.py:Class."
        )
    values, _ = replay_settings(run, given | {"trust": options.trust})
    file, _, _ = str(values["env"]).rpartition(":")
    if file.endswith(".py") and not os.path.isfile(file):
        raise UsageError(
            f"The environment's file {file} is gone. Start the viewer with --fork --env "
            "FILE.py:Class."
        )
    held_out = str(values.get("eval_data", ""))
    if set_name == "validation" and (is_hub(held_out) or os.path.exists(held_out)):
        values["data"] = held_out
    if values.get("mix"):
        values.pop("data", None)  # each member has its own
    kept = RunConfig.model_fields.keys() - _OF_THE_MODEL
    return {key: value for key, value in values.items() if key in kept} | {"model": ORACLE}


def branch_config(
    run: StoredRun, set_name: str, tree: Tree, choice: ModelChoice | None, options: ForkOptions
) -> RunConfig:
    """The config of a branch of this tree. Without a `choice`, its reply is typed."""
    values = environment_settings(run, set_name, options)
    # A validation may have had a temperature of its own.
    values["sampling"] = sampling_of(run, tree) | {"top_logprobs": 0}
    values["compute"] = {"dtype": run.config.get("compute", {}).get("dtype", "auto")}
    if choice:
        values["sampling"]["temperature"] = choice.temperature
        values |= _model_settings(run, choice, options)
    if values.get("backend") in CHAT_BACKENDS:  # an endpoint has its own template
        values["chat"] = values.get("chat", {}) | {"template": None}
    own = {key: value for key, value in options.given.items() if key in _OF_THIS_MACHINE}
    return checked(RunConfig, deep_merge(values, own))


def sampling_of(run: StoredRun, tree: Tree) -> Values:
    """The settings with which a tree's turns were sampled."""
    return dict(tree.meta.get("sampling") or run.config["sampling"])


def _model_settings(run: StoredRun, choice: ModelChoice, options: ForkOptions) -> Values:
    if choice.source == "endpoint":
        address = {"backend": choice.backend, "base_url": choice.base_url}
        return address | {"model": choice.name, "server": {"api_key_env": choice.api_key_env}}
    if choice.source == "folder":
        found = with_model_found(with_absolute_paths({"model": choice.name}, Path()))
        # A model that forkgym has trained is prompted as it was then.
        trained = inherited_settings.under_chat_of(Path(found["model"]), {"trust": options.trust})
        return found | ({"chat": trained["chat"]} if "chat" in trained else {})
    if choice.name not in own_models(run):
        raise UsageError(
            f"The run has no {choice.name} any more: training keeps only its latest checkpoints."
        )
    if choice.name != _OWN_MODEL:
        return {"model": str((run.folder / choice.name).absolute())}
    if run.config["backend"] in CHAT_BACKENDS:
        return _own_endpoint(run, options)
    # Not on the run's vLLM server, which may be training, and would have to load other weights.
    return {"model": run.config["model"]}


def _own_endpoint(run: StoredRun, options: ForkOptions) -> Values:
    """The endpoint of a run, which must not make this user send a key where its author likes."""
    stored = with_nones(run.config)
    server = stored.get("server", {})
    usual_key = CHAT_BACKENDS[stored["backend"]].key_variable
    names_a_key = server.get("api_key_env") not in (None, usual_key) or server.get("headers_env")
    is_trusted = options.trust or trust.is_own_server(run.config)
    if (stored.get("base_url") or names_a_key) and not is_trusted:
        raise UsageError(
            f"{run.folder / 'config.toml'} names an endpoint, and the keys to send there, that you "
            "are not known to have used. Read the file and start the viewer with --trust, or "
            'choose "An endpoint" and give the address yourself.'
        )
    values = {key: stored.get(key) for key in ("model", "backend", "base_url")} | {"server": server}
    accept_secrets(values)
    return values


def model_label(run: StoredRun, choice: ModelChoice, config: RunConfig) -> str:
    """What a branch's turns say of who sampled them. `config` is the branch's."""
    # A run's folder or `best` stands for another checkpoint later, so the config's name is taken.
    name = _with_address(config.model, config.backend, config.base_url)
    if choice.source == "run":
        name = own_models(run).get(choice.name, name)
    return f"{name}, temperature {choice.temperature:g}"
