"""Losses, which turn a batch of tokens into a scalar to minimise.

They use only the methods of tensors, so importing them does not import torch.
"""
