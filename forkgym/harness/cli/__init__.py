"""The `forkgym` command."""
