"""The note that tells a teacher which criteria of a rubric were missed."""

from forkgym.core.criteria import unmet_criteria
from forkgym.core.settings import Settings
from forkgym.core.tree import Episode, Tree


class CriteriaNote(Settings):
    """Tells the teacher the criteria that an episode did not meet."""

    unmet_by_all: bool = False
    """Whether to name only the criteria that no judged episode of the task met, as CriPO does."""

    def __call__(self, tree: Tree, episode: Episode) -> str | None:
        unmet = unmet_criteria(episode)
        if self.unmet_by_all:
            for other in tree.kept():
                missed = unmet_criteria(other)
                is_judged = bool(missed) or (other.last.terminated and not other.crash)
                if is_judged:
                    unmet = [criterion for criterion in unmet if criterion in missed]
        if not unmet:
            return None
        listed = "".join(f"\n- {criterion}" for criterion in unmet)
        return f"For reference, a good answer meets these criteria:{listed}"
