"""Conversion of TensorDicts into segments, the input of every scorer."""
