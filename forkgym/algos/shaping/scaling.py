"""The base of shapers that multiply each token's advantage by a factor."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from pydantic import PrivateAttr

from forkgym.core.batch import TokenBatch
from forkgym.core.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

_PATIENCE = 10
"""After how many steps with advantages a run is told that a shaper has changed none of them."""


class Scaling(Settings):
    """Multiplies advantages by `factors`, which a subclass writes, and reports how many changed.

    The advantages change and not the weights, so that the loss's divisor and its KL term stay as
    they are.
    """

    label: ClassVar[str]
    """The shaper's name in its metric, `LABEL_share`, and in its warning."""

    # They stay on the device until the step ends, since reading them would stall each pass.
    _changed: "Tensor | int" = PrivateAttr(0)
    _advantaged: "Tensor | int" = PrivateAttr(0)
    _idle_steps: int = PrivateAttr(0)
    _has_acted: bool = PrivateAttr(False)

    def factors(self, batch: TokenBatch) -> "Tensor":
        """The factor on each token's advantage, of shape [tokens] and without a gradient."""
        raise NotImplementedError

    def __call__(self, batch: TokenBatch) -> TokenBatch:
        advantages = batch.advantages * self.factors(batch)
        self._changed = self._changed + (advantages != batch.advantages).count_nonzero()
        self._advantaged = self._advantaged + batch.advantages.count_nonzero()
        return replace(batch, advantages=advantages)

    def adapt(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Report the share of the step's advantages that changed, and warn if none ever does."""
        changed, advantaged = int(self._changed), int(self._advantaged)
        self._changed = self._advantaged = 0
        if not advantaged:
            return {}
        if changed:
            self._has_acted = True
        elif not self._has_acted:
            self._idle_steps += 1
            if self._idle_steps == _PATIENCE:
                log.warning(
                    "The shaper %r has changed no advantage in %d steps, so this run has trained "
                    "as it would without it. docs/losses.md says when it acts.",
                    self.label,
                    _PATIENCE,
                )
        return {f"{self.label}_share": changed / advantaged}
