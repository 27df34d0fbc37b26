"""What a run tells its user."""

import os
import sys


def say(message: str, *details: str) -> None:
    """Prints to stderr, once per machine, with an indented line for each detail."""
    if not int(os.environ.get("LOCAL_RANK") or 0):
        print("\n  ".join([f"playshards: {message}", *details]), file=sys.stderr, flush=True)
