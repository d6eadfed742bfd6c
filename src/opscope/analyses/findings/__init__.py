"""What is worth changing, judged from the evidence in a trace."""
