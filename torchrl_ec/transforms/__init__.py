"""The TorchRL interface: transforms and trainer hooks."""
