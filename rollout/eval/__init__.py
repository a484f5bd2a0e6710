"""Scores, their intervals, comparisons and reports."""
