"""Run a model that has stand-ins for its weights, by fetching each layer's as the layer runs."""

import copy
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from forkgym.engine.architecture import layers_of, modules_outside_layers

Fetch = Callable[[Sequence[Tensor]], Sequence[Tensor]]
"""A function from some stand-ins to their whole weights."""


class _Place(NamedTuple):
    """Where a module keeps a stand-in."""

    parameters: dict[str, Any]
    name: str
    stand_in: Tensor


def borrow(model: Any, stand_ins: Container[Tensor], fetch: Fetch) -> Callable[[], None]:
    """Make a model fetch weights as it needs them. Returns a function that undoes this.

    A layer has its weights while it runs, and the rest of the model for a whole forward pass. The
    embeddings and the output layer can also be called by themselves. A fetched weight gets no
    gradient.
    """

    def fetching(module: nn.Module, parts: Iterable[nn.Module]) -> Callable[..., Any]:
        places = [
            _Place(part._parameters, name, weight)
            for part in parts
            for name, weight in part.named_parameters(recurse=False, remove_duplicate=False)
            if weight in stand_ins
        ]
        return partial(_with_weights, places, fetch, module.forward)

    forwards = {model: fetching(model, modules_outside_layers(model))}
    for module in (model.get_input_embeddings(), model.get_output_embeddings()):
        forwards[module] = fetching(module, module.modules())
    for layer in layers_of(model):
        forwards[layer] = partial(_keeping_nothing, fetching(layer, layer.modules()))
    for module, forward in forwards.items():
        module.forward = forward

    def undo() -> None:
        for module in forwards:
            del module.forward

    return undo


def _with_weights(
    places: Sequence[_Place], fetch: Fetch, forward: Callable[..., Any], /, *args: Any, **named: Any
) -> Any:
    absent = [place for place in places if place.parameters[place.name] is place.stand_in]
    distinct = [*dict.fromkeys(place.stand_in for place in absent)]  # some may be tied
    wholes = dict(zip(distinct, fetch(distinct), strict=True)) if distinct else {}
    for place in absent:
        place.parameters[place.name] = nn.Parameter(wholes[place.stand_in], requires_grad=False)
    try:
        return forward(*args, **named)
    finally:
        for place in absent:
            place.parameters[place.name] = place.stand_in


def _keeping_nothing(forward: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
    """Run a layer so that a backward pass runs it again, or autograd would keep all weights."""
    if torch.is_grad_enabled():
        return checkpoint(forward, *args, use_reentrant=False, **named)
    return forward(*args, **named)


def sharing_weights(model: Any) -> Any:
    """Copy a model's structure. The copy's parameters are new objects over the same memory."""
    shared = {
        id(weight): nn.Parameter(weight.data, weight.requires_grad) for weight in model.parameters()
    }
    return copy.deepcopy(model, shared)
