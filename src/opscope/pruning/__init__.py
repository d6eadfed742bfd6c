"""Pruned embedding lookups for any device."""
