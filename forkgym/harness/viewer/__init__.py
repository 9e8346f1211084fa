"""The viewer: a page for finding, reading and forking episodes, served or written as a report."""
