"""Report -> text, Markdown, reStructuredText, CSV, JSON and HTML."""
