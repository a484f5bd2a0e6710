"""Graders of a reply, for tasks that come as rows of data."""
