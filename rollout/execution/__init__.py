"""Runs episodes: which task meets which harness, in what sandbox, and when."""
