"""Find the runs below a folder."""

from pathlib import Path


def find_runs(folder: Path) -> list[str]:
    """The runs' paths relative to `folder`, in order. A folder that is a run itself is `"."`."""
    if (folder / "config.toml").is_file():
        return ["."]
    configs = folder.rglob("config.toml")
    return sorted(config.parent.relative_to(folder).as_posix() for config in configs)
