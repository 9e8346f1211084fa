"""A shaper that weighs a token by the part of its reply that it is in."""

from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import Field, model_validator

from forkgym.algos.shaping.scaling import Scaling
from forkgym.core.batch import TokenBatch
from forkgym.core.spans import Span

if TYPE_CHECKING:
    from torch import Tensor


class SpanWeights(Scaling):
    """Multiplies each advantage by the weight of its token's `Span`.

    The fixed text round a tool call has almost no entropy, so the shapers that go by entropy mostly
    tell that syntax from content. This one does so directly. It is ours, and no published method.
    """

    label: ClassVar[str] = "span_weights"
    needs: ClassVar[tuple[str, ...]] = ("spans",)
    separable: ClassVar[bool] = True
    needs_advantage: ClassVar[bool] = True

    text: float = Field(1.0, ge=0)
    """The weight of anything outside reasoning and calls, such as an answer."""
    reasoning: float = Field(1.0, ge=0)
    syntax: float = Field(0.2, ge=0)
    """The weight of a call's fixed text, such as its brackets and its arguments' names."""
    tool: float = Field(1.0, ge=0)
    """The weight of a call's first token, which decides to call, and of the tool's name."""
    argument: float = Field(1.0, ge=0)
    """The weight of the arguments' values."""

    @property
    def weights(self) -> dict[Span, float]:
        return {
            Span.TEXT: self.text,
            Span.REASONING: self.reasoning,
            Span.SYNTAX: self.syntax,
            Span.NAME: self.tool,
            Span.ARGUMENT: self.argument,
        }

    @model_validator(mode="after")
    def _tells_spans_apart(self) -> Self:
        if len(set(self.weights.values())) == 1:
            raise ValueError("the weights are all equal, so they tell no span from another")
        return self

    def factors(self, batch: TokenBatch) -> "Tensor":
        assert batch.spans is not None
        factors = batch.advantages.new_ones(len(batch.spans))
        for span, weight in self.weights.items():
            factors = factors.where(batch.spans != span, weight)
        return factors
