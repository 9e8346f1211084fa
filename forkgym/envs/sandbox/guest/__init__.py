"""Programs that run inside the sandbox, where forkgym itself cannot be imported.

They are sent there as source, so they import only each other and what the sandbox has.
"""

import functools
from importlib import resources

_LOADER = """
import sys
arguments, sys.argv[1:] = sys.argv[1:], []
sys.modules["_guest"] = type(sys)("_guest")
sys.modules["_guest"].__path__ = []
for name, source in zip(arguments[::2], arguments[1::2]):
    module = sys.modules["_guest." + name] = type(sys)("_guest." + name)
    module.__package__ = "_guest"
    exec(compile(source, "<forkgym>", "exec"), vars(module))
module.main()
"""


@functools.cache
def source(name: str) -> str:
    return resources.files(__package__).joinpath(f"{name}.py").read_text("utf-8")


def command(*modules: str) -> list[str]:
    """Build a command that loads these modules in order, and calls the last one's `main`."""
    words = ["python", "-P", "-c", _LOADER]
    for module in modules:
        words += [module, source(module)]
    return words
