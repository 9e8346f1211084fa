"""Say which setting or hardware would shorten a run's steps most."""

from dataclasses import dataclass

from forkgym.core.episode_clock import WAITING_FOR_LOOP
from forkgym.harness.config.schema import TrainConfig
from forkgym.harness.training.step_clock import EPISODE_PARTS, Times

_LARGE = 0.25
"""The share of the time from which stragglers, or a part that could overlap another, matter."""
_CURES = {
    "waiting_for_slot": "Episodes wait for a slot. Raise concurrency.",
    WAITING_FOR_LOOP: (
        "Episodes wait for a busy event loop. Raise ray.workers, and see that no async method of "
        "the environment blocks."
    ),
    "weights": (
        "Sending the weights takes longest. An adapter (learner.lora_rank) is smaller, and a "
        "larger tasks_per_step sends them less often."
    ),
    "checkpoint": "Saving takes longest. Raise checkpoint_every, or put out on a faster disk.",
    "validation": "Validation takes longest. Raise validation.every, or lower validation.tasks.",
    "bookkeeping": (
        "Work in the run's own process takes longest, such as the credit rule and the files. More "
        "GPUs would not shorten it."
    ),
}


@dataclass(frozen=True)
class Advisor:
    """Gives the advice that fits a run's settings and hardware."""

    config: TrainConfig
    is_on_gpu: bool
    """Whether the learner, and so the built-in sampler, computes on a GPU."""

    def advice(self, times: Times) -> str:
        """Name what holds the run up most, and what to change."""
        part = self._largest(times)
        if part in EPISODE_PARTS and self._has_stragglers(times):
            return self._for_stragglers()
        cure = _CURES.get(part) or self._more_hardware_for(part)
        if self._could_overlap(times):
            cure += " With staleness = 1, the servers would sample while the learner updates."
        return cure

    @property
    def _has_servers(self) -> bool:
        return self.config.backend == "vllm"

    def _largest(self, times: Times) -> str:
        seconds = dict(times.seconds)
        is_sampler_full = not self._has_servers and not self.is_on_gpu
        if is_sampler_full and seconds["sampling"] > seconds["tools"] + seconds["grading"]:
            # More episodes at once would only wait for the same cores.
            seconds["sampling"] += seconds.pop("waiting_for_slot")
        return max(seconds, key=seconds.__getitem__)

    def _has_stragglers(self, times: Times) -> bool:
        return times.straggler_seconds >= max(_LARGE * times.total, _playing_seconds(times) / 2)

    def _could_overlap(self, times: Times) -> bool:
        if not self._has_servers or self.config.vllm.sleep or self.config.staleness:
            return False
        return min(_playing_seconds(times), times.seconds["update"]) >= _LARGE * times.total

    def _for_stragglers(self) -> str:
        finding = "A step waits mostly for a few slow episodes, so more hardware would stand idle."
        if self.config.vllm.sleep:  # which rules staleness out
            return f"{finding} Lower max_turns or max_episode_tokens, or set growth.spare."
        return f"{finding} Raise staleness, and concurrency with it, to play later tasks meanwhile."

    def _more_hardware_for(self, part: str) -> str:
        if part == "update":
            if not self.is_on_gpu:
                return "The update takes longest. Give it a GPU, or more learners."
            return "The update takes longest. Give more GPUs to the learners."
        if part == "sampling":
            if self._has_servers:
                return "Sampling takes longest. Add servers, with vllm.start or vllm.replicas."
            if self.is_on_gpu:
                return 'Sampling takes longest. Give it servers, with backend = "vllm".'
            return "Sampling takes longest. Give it a GPU."
        subject = "Grading takes" if part == "grading" else "The environment's steps take"
        return (
            f"{subject} longest. If that is computing, raise ray.workers to give it more cores. "
            "If it is a call to a service, that service needs the hardware."
        )


def _playing_seconds(times: Times) -> float:
    return sum(times.seconds[part] for part in EPISODE_PARTS)
