"""Recording: profile(), launching scripts, finding steps and labelling modules."""
