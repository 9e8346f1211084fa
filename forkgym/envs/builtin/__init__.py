"""The environments that come with forkgym."""
