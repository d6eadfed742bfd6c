"""Trace -> Report, one module per question."""
