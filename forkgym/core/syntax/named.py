"""The call syntaxes by the names that `chat.syntax` takes."""

from forkgym.core.errors import UsageError
from forkgym.core.loading import load_object, located
from forkgym.core.syntax.json_calls import BareCalls, HermesCalls
from forkgym.core.syntax.python_calls import PYTHON_CALLS
from forkgym.core.syntax.replies import CallSyntax
from forkgym.core.syntax.xml_calls import XmlCalls

_ALL: tuple[CallSyntax, ...] = (HermesCalls(), XmlCalls(), BareCalls(), PYTHON_CALLS)

SYNTAXES = {syntax.name: syntax for syntax in _ALL}


def is_users_own(name: object) -> bool:
    """Whether a value of `chat.syntax` names code to import, as `FILE.py:Class` does."""
    return isinstance(name, str) and ":" in name


def syntax_named(name: str) -> CallSyntax | None:
    """The syntax that a value of `chat.syntax` names, or None for `auto`."""
    if not is_users_own(name):
        return SYNTAXES.get(name)
    kind = load_object(name)
    try:
        syntax = kind() if isinstance(kind, type) else kind
    except Exception as error:
        raise UsageError(f"Cannot make the call syntax {name}: {located(error)}") from error
    if not isinstance(syntax, CallSyntax):
        raise UsageError(
            f"chat.syntax: {name} must have a `name`, and the methods `find`, `write` and "
            "`describe`."
        )
    return syntax
