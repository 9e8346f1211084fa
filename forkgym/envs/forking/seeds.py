"""Give a fork new randomness, so that it does not repeat its original's future."""

import random
import types

import gymnasium
import numpy as np

from forkgym.core.task import derive_seed
from forkgym.envs.forking.copying import NOT_STATE, AnyEnv, layers_of
from forkgym.envs.forking.forkable import Forkable


def reseed(env: AnyEnv, seed: int) -> None:
    """Reseed, in place, the random generators that an environment and its wrappers hold.

    It looks among each layer's attributes, and two levels further into their attributes.
    """

    def redraw(holder: object, *place: object) -> None:
        for key, value in vars(holder).items():
            if isinstance(value, np.random.Generator):
                fresh = type(value.bit_generator)(derive_seed(seed, *place, key))
                value.bit_generator.state = fresh.state
            elif isinstance(value, random.Random | np.random.RandomState):
                value.seed(derive_seed(seed, *place, key) % 2**32)
            elif len(place) < 3 and hasattr(value, "__dict__") and not callable(value):
                if isinstance(value, types.ModuleType | gymnasium.Space):
                    continue
                is_layer = any(value is each for each in layers)
                if not is_layer and key not in (*NOT_STATE, *getattr(holder, "shared", ())):
                    redraw(value, *place, key)

    layers = layers_of(env)
    for depth, layer in enumerate(reversed(layers)):
        redraw(layer, depth)
    if isinstance(base := env.unwrapped, Forkable) and base._record:
        base._record.events.append(seed)
