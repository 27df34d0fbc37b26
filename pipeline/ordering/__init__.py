"""Who gets which window, and when. Pure NumPy, apart from finding the rank and the epoch."""
