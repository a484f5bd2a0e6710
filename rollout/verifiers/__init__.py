"""Turns what an agent did into a reward."""
