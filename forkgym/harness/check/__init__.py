"""`forkgym check`: audit an environment, or all that a config file names."""
