"""Maths problems with a Python tool."""
