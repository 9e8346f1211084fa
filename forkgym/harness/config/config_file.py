"""Read a config file."""

import tomllib
from pathlib import Path

from forkgym.core.errors import UsageError
from forkgym.envs.data.text import decode_text
from forkgym.harness.config.paths import with_absolute_paths
from forkgym.harness.config.values import File, Values, with_nones


def read_config(file: File) -> Values:
    """Read a TOML file's settings. Relative paths in it are taken from the file's folder."""
    path = Path(file).expanduser()
    try:
        values = tomllib.loads(decode_text(path.read_bytes(), path))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    values.pop("record", None)
    return with_absolute_paths(with_nones(values), path.parent)
