"""Notes: what a teacher is told about an episode, and its student is not."""
