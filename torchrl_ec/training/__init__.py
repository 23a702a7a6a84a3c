"""The loss, the trainer and their data structures."""
