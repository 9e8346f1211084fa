"""Shapers, which change rewards before the credit rule or token batches before the loss.

Several shapers can be used together.
"""
