"""Scorers, memories and bonus rules, which operate on plain tensors."""
