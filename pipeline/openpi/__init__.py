"""`playshards openpi-train`: openpi's trainers on our loader. Only `internals.py` imports openpi."""
