"""Episodic curiosity for Gymnasium and Stable-Baselines3, in one module each."""
