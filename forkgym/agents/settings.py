"""How messages reach a model."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from forkgym.core.settings import Settings, check_url
from forkgym.core.syntax.named import SYNTAXES, is_users_own

WEIGHT_SYNCS = ("disk", "nccl", "ipc")


class Chat(Settings):
    """How a conversation is written for a model: its chat template and its call syntax."""

    syntax: str = "auto"
    """How calls are written: a built-in syntax's name, or your own as `FILE.py:Class`. `auto`
    follows the chat template, or a chat endpoint's own calls."""
    history: Literal["append", "rerender"] = "append"
    """`append` keeps every sampled token in the context. `rerender` asks the template each turn,
    which may drop earlier reasoning; where it changes the past, a new training sample starts."""
    template: str | None = None
    """A Jinja file to use instead of the model's chat template."""
    template_args: dict[str, Any] = Field(default_factory=dict)
    """Variables for the template, such as `enable_thinking`."""

    @field_validator("syntax")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name != "auto" and name not in SYNTAXES and not is_users_own(name):
            raise ValueError(f"Give auto, {', '.join(SYNTAXES)}, or your own as FILE.py:Class")
        return name


class Vllm(Settings):
    """The vLLM servers: the user's at `base_url` and `replicas`, or those that forkgym starts."""

    replicas: tuple[str, ...] = ()
    """Further servers with the same model."""
    start: int = Field(0, ge=0)
    """How many servers to start on this machine, and to stop at the end."""
    python: str | None = None
    """The interpreter that has vLLM; by default forkgym's own."""
    args: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    """Each started server's `CUDA_VISIBLE_DEVICES`. By default each gets cards of its own, which
    it shares with a learner only if it sleeps."""
    sleep: bool = False
    """Have the servers free their memory while the learner works."""
    weight_sync: str | None = None
    """`disk`, `nccl`, `ipc`, or your own `WeightSync` as `FILE.py:Class`. By default full weights
    go from GPU to GPU where the servers allow it, and anything else through the disk."""
    patience: float = Field(600, gt=0)
    """Seconds to wait for a server to start or, when all are lost, for one to return."""

    @field_validator("weight_sync")
    @classmethod
    def _is_a_weight_sync(cls, name: str | None) -> str | None:
        if name is not None and name not in WEIGHT_SYNCS and not is_users_own(name):
            raise ValueError(f"Give {', '.join(WEIGHT_SYNCS)}, or your own as FILE.py:Class")
        return name

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        for url in self.replicas:
            check_url(url, "each of replicas", "v1")
        if self.start and self.replicas:
            raise ValueError("give start or replicas, not both")
        if not self.start and (self.python or self.args or self.devices):
            raise ValueError("python, args and devices are for servers that it is told to start")
        if len(self.devices) not in (0, self.start):
            raise ValueError("devices needs one entry for each server")
        return self
