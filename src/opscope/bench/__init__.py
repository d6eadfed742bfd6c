"""The timing harness and the built-in suites."""
