"""Data files in any of the usual formats, as rows."""
