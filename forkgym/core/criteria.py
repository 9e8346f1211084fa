"""Which of a rubric's criteria an episode did not meet."""

from forkgym.core.tree import Episode

UNMET_CRITERIA = "unmet_criteria"
"""The key in `Turn.details` of a list with the text of each criterion that was judged unmet."""


def unmet_criteria(episode: Episode) -> list[str]:
    """The texts of the criteria that an episode was judged not to meet, each once.

    The wrapper `rubric` records them, and so may an environment, with
    `self.add_details(unmet_criteria=[...])`. The list is also empty for an episode that was not
    judged, such as a truncated one.
    """
    unmet: list[str] = []
    for turn in episode.turns:
        unmet += as_texts(turn.details.get(UNMET_CRITERIA))
    return list(dict.fromkeys(unmet))


def as_texts(recorded: object) -> list[str]:
    """The criteria in what was recorded as unmet, which may be a list, one of them, or nothing."""
    if not recorded:
        return []
    return [*map(str, recorded)] if isinstance(recorded, list | tuple) else [str(recorded)]


def is_judged(episode: Episode) -> bool:
    """Whether an episode was judged by criteria, so that no unmet ones means that it met all."""
    return any(UNMET_CRITERIA in turn.details for turn in episode.turns)
