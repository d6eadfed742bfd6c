"""Speed targets, each measured beside its peer. Run them with ``make bench``."""
