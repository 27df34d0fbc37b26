"""The long-horizon benchmark: chains of five instructions, on CALVIN's simulator or the play table."""
