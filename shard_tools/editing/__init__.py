"""Adding episodes, fields and sentences to a finished split from Python."""
