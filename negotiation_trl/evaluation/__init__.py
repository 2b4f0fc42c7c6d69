"""Measures buyers: metrics, intervals, comparisons and the audit."""
