"""Reads data sets as people publish them."""
