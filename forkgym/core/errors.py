"""The errors forkgym raises on purpose. Each message is written to be shown without a traceback."""

import difflib
import importlib.util
from collections.abc import Iterable

from forkgym.core.redaction import masked_error


class ForkgymError(Exception):
    """The base class of every error that forkgym raises on purpose. Its message holds no key."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(masked_error(each) if isinstance(each, str) else each for each in args))


class UsageError(ForkgymError):
    """Bad input or settings. Stops the run; the command line exits with status 2."""


class EnvError(ForkgymError):
    """The environment's infrastructure failed. The episode is counted apart and never scored."""


class CrashError(EnvError):
    """The user's code broke on a reply of the model. A run scores the episode as a failure."""


class PolicyError(ForkgymError):
    """A model call failed after its retries. The episode is counted apart and never scored."""


class ForkError(UsageError):
    """The environment cannot be forked as it is declared."""


class TemplateError(UsageError):
    """The model's chat template does not take these messages."""


class MismatchError(ForkgymError):
    """Sampler and learner disagree about log-probabilities, so training would be wrong."""


class ContextError(ForkgymError):
    """A prompt leaves no room for a reply. The episode ends truncated."""


def describe(error: BaseException) -> str:
    """Describe any exception for the user: its message, after its type unless it is forkgym's."""
    if isinstance(error, ForkgymError):
        return str(error)
    return masked_error(f"{type(error).__name__}: {error}".removesuffix(": "))


def suggest(word: str, choices: Iterable[str]) -> str:
    """The tail of an "unknown name" message: the nearest choice, or all of them."""
    names = sorted(choices)
    # A dotted or namespaced choice is also found by its last part alone.
    tails = {name.replace("/", ".").rsplit(".", 1)[-1].lower(): name for name in reversed(names)}
    spellings = tails | {name.lower(): name for name in names}
    if nearest := difflib.get_close_matches(word.lower(), spellings, n=1):
        return f"Did you mean {spellings[nearest[0]]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none."


def require(extra: str, purpose: str, *modules: str) -> None:
    """Raise a `UsageError` with the install command if any of an extra's modules is missing."""
    if any(importlib.util.find_spec(module) is None for module in modules):
        raise UsageError(
            f"{purpose} needs the [{extra}] extra: run pip install '.[{extra}]' "
            "in a checkout of forkgym."
        )
