"""Saves a run, but only at moments when its weights, its files and its state agree."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from forkgym.harness.config.schema import TrainConfig
from forkgym.harness.runs import atomic, checkpoints
from forkgym.harness.runs.checkpoints import TrainState
from forkgym.harness.runs.folder import GROWING
from forkgym.harness.training.episode_store import EpisodeStore
from forkgym.harness.training.model import TrainedModel

_STEPS_BETWEEN_FULL_WEIGHTS = 10


class Checkpointer:
    """Writes the checkpoints of one run into its folder."""

    def __init__(
        self,
        config: TrainConfig,
        model: TrainedModel,
        state: TrainState,
        folder: Path,
        store: EpisodeStore | None,
    ) -> None:
        self._store = store
        self._config, self._model, self._state, self._folder = config, model, state, folder
        self.can_save = True
        """False from the start of a change until its end, and so for good if it fails."""

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Hold this while the weights or the files change, and until the state has caught up."""
        self.can_save = False
        yield
        self.can_save = True

    async def save(self) -> None:
        """Write a checkpoint of the current step, and delete those that are no longer kept."""
        self._state.sizes = {name: atomic.size(self._folder / name) for name in GROWING}
        arguments = (self._folder, self._state, self._write, self._config.keep_checkpoints)
        await self._model.backend.run(checkpoints.save, *arguments)

    def _write(self, checkpoint: Path) -> None:
        self._model.save(checkpoint)
        if self._store:
            self._store.save(checkpoint)

    @property
    def is_due(self) -> bool:
        usual = 1 if self._config.learner.lora_rank else _STEPS_BETWEEN_FULL_WEIGHTS
        return self._state.step % (self._config.checkpoint_every or usual) == 0
