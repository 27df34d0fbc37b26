"""Who gets which window, and when. It is pure NumPy, apart from finding the rank, and needs no frame."""
