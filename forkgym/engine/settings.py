"""The engine's settings, apart from its code so that a config can be checked without torch."""

import os
from itertools import pairwise
from typing import Annotated, Any, Literal

import numpy
from pydantic import (
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)

from forkgym.core.settings import Settings

_Decay = Annotated[float, Field(ge=0, lt=1)]
# The last factor holds for good, so with 0 a longer run would silently learn nothing.
_Point = tuple[Annotated[int, Field(ge=0)], Annotated[float, Field(gt=0)]]


def _with_one_message(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Validate a number or `auto` with one error, where pydantic gives one for each alternative."""
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(f"Give 'auto' or a positive number, not {value!r}") from None


_OR_AUTO = WrapValidator(_with_one_message)


class Compute(Settings):
    """Where and how a local model runs."""

    device: str = "auto"
    """`cpu`, `cuda` or `cuda:N`; `auto` takes a GPU if there is one."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the arithmetic and of frozen weights; trained weights are always kept in float32. `auto`
    is bfloat16 on a GPU, and on a CPU where that is faster."""
    packing: bool = True
    """Compute shared prefixes once, if the model allows it."""
    attention: Literal["auto", "blocks", "flex"] = "auto"
    """Of the learner over a trie. `auto` is FlexAttention on a GPU, if a probe agrees with it."""
    parallel: Literal["ddp", "fsdp"] = "ddp"
    """Under torchrun or accelerate: whether each rank has all the weights, or a slice."""
    cache_gb: Annotated[Annotated[float, Field(gt=0)] | Literal["auto"], _OR_AUTO] = "auto"
    """The most that the built-in sampler's key-value cache may take; `auto` goes by free memory."""


class Learning(Settings):
    """The optimiser (AdamW) and what it trains."""

    lr: float = Field(1e-4, gt=0)
    """By default 1e-4 for LoRA and 1e-6 for full weights."""
    lr_schedule: tuple[_Point, ...] = ()
    """Pairs of a number of updates made and a factor for `lr`, joined by straight lines."""
    betas: tuple[_Decay, _Decay] = (0.9, 0.999)
    weight_decay: float = Field(0.0, ge=0)
    max_grad_norm: float = Field(1.0, gt=0)
    lora_rank: int = Field(8, ge=0)
    """0 trains all weights."""
    lora_alpha: float | None = Field(None, gt=0)
    """By default twice the rank."""
    lora_modules: tuple[str, ...] = ()
    """The ends of the names of the layers to adapt. By default the text model's linear layers,
    without the output layer, routed experts and layers whose adapter vLLM would skip."""
    pack_tokens: Annotated[Annotated[int, Field(ge=1)] | Literal["auto"], _OR_AUTO] = "auto"
    """Tokens in one forward pass; `auto` goes by free memory. It never changes the gradient."""
    recompute: bool = False
    """Recompute each layer's activations in the backward pass, to save memory."""
    max_logprob_gap: float = Field(0.1, gt=0)
    """Stop if the sampler's log-probabilities differ from the learner's by more, on average and
    without a few outliers."""

    @model_validator(mode="before")
    @classmethod
    def _slower_for_full_weights(cls, values: Any) -> Any:
        full = isinstance(values, dict) and values.get("lora_rank") in (0, "0")
        return {"lr": 1e-6} | values if full else values

    @field_validator("lr_schedule")
    @classmethod
    def _in_order(cls, points: tuple[_Point, ...]) -> tuple[_Point, ...]:
        if any(one[0] >= other[0] for one, other in pairwise(points)):
            raise ValueError("The numbers of updates must rise")
        return points

    def rate(self, updates: int) -> float:
        """Return the learning rate for the next update, after `updates` have been made."""
        counts, factors = zip(*(self.lr_schedule or [(0, 1.0)]), strict=True)
        return self.lr * float(numpy.interp(updates, counts, factors))


def place() -> tuple[int, int]:
    """Return this process's rank and the number of ranks, as torchrun and accelerate set them."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
