"""Fork a stored episode from the viewer.

The viewer's process only checks requests and keeps branches. Environments and models run in a child
process (`child.py`), so nothing that they do can hold up the page.
"""
