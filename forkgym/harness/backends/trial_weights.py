"""Prove that a transfer of full weights replaces every one of a server's weights.

Log-probabilities cannot show this: the first weights are those that the server has already, and an
early update is smaller than bfloat16's rounding. So each server is first sent the weights with
their signs flipped, and then the true ones. Every weight's checksum must differ between the two.
The flipping happens on the way, so the learner's own weights are never touched.
"""

import hashlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save
from torch import Tensor

from forkgym.agents.vllm.sampler import VllmSampler
from forkgym.agents.vllm.weight_sync import WeightSource
from forkgym.core.errors import MismatchError, UsageError
from forkgym.core.sampling import Sampling

_OF_NOTHING = hashlib.sha256().hexdigest()
_IN_A_LAYER = re.compile(r"\blayers\.(\d+)\.(.+)")
_SCALE = re.compile(r"_scale(_inv)?$")


class Flipped:
    """A `WeightSource` with the opposite of each of another one's numbers, zeros included."""

    def __init__(self, source: WeightSource) -> None:
        self._source = source

    def specs(self, dtype: Any = None) -> Sequence[tuple[str, tuple[int, ...], Any]]:
        return self._source.specs(dtype)

    def tensors(self, dtype: Any = None) -> Iterator[tuple[str, Tensor]]:
        return ((name, _flipped(tensor)) for name, tensor in self._source.tensors(dtype))

    def save(self, folder: Path, dtype: Any = None) -> None:
        self._source.save(folder, dtype)
        for file in folder.glob("*.safetensors"):
            # `load_file` maps the file, so all its tensors are copied before it is written.
            flipped = {name: _flipped(tensor) for name, tensor in load_file(file).items()}
            file.write_bytes(save(flipped, metadata={"format": "pt"}))


def _flipped(tensor: Tensor) -> Tensor:
    """Whole numbers are left as they are, since they may be indices."""
    return -tensor if tensor.is_floating_point() else tensor.clone()


async def checksums(server: VllmSampler, prompt: list[int]) -> dict[str, str]:
    """The checksum of each weight of a server, by vLLM's name for it.

    Where a server offers none, its greedy reply to `prompt` stands for all its weights.
    """
    try:
        answer = await server.control("/weight_checker", {"action": "checksum"})
    except UsageError:  # it has no such route
        answer = {}
    if found := answer.get("checksums"):
        return dict(found)
    greedy = Sampling(temperature=0, max_tokens=16)
    reply = await server.complete(prompt, greedy, seed=0, stop_ids=())
    return {"the whole model": str(reply.ids)}


def require_all_replaced(
    server: VllmSampler, trial: Mapping[str, str], true: Mapping[str, str], sent: Collection[str]
) -> None:
    """Raise `MismatchError` if a weight has the same checksum after the trial as after the truth.

    `sent` are the names that the learner has for its weights.
    """
    expected = _replaceable(true, sent)
    if kept := [name for name in expected if trial.get(name) == true[name]]:
        raise MismatchError(
            f"{server.client.url} was sent new weights, but has kept {len(kept)} of its "
            f"{len(expected)} as they were, such as {kept[0]}. It would go on sampling from those."
        )


def _replaceable(served: Mapping[str, str], sent: Collection[str]) -> list[str]:
    """Those of a server's weights that the trial must change."""
    # In a multimodal model, vLLM has the text part under this name. No other part is trained.
    names = [name for name in served if "language_model." in name] or list(served)
    own = {found.groups() for name in sent if (found := _IN_A_LAYER.search(name))}
    kinds = {kind for _, kind in own}

    def is_unused(name: str) -> bool:
        """Whether the learner has this weight only in other layers, as where they share keys."""
        found = _IN_A_LAYER.search(name)
        return found is not None and found[2] in kinds and found.groups() not in own

    # A quantised layer's scale does not depend on signs.
    return [
        name
        for name in names
        if served[name] != _OF_NOTHING and not _SCALE.search(name) and not is_unused(name)
    ]
