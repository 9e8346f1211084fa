"""The viewer: one page, served for a run or written as a report."""
