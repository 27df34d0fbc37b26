"""How a field's frames become chunks of bytes, and frames again."""
