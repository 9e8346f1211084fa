"""Other frameworks' environments, as forkgym's."""
