"""The parts of ``ranks``."""
