"""The steps of a window at another rate than the stored frames have. Pure arithmetic.

Frames and steps both count from 0 at the beginning of a range. The *pace* is the number of frames in a step.
Frame n lasts from time n to n + 1, and step k from `k * pace` to `(k + 1) * pace`.
"""

from fractions import Fraction

import numpy as np

OWN_RATE = Fraction(1)

_FINEST_RATE = 1001  # the denominator of NTSC's 29.97


def pace_of(stored_fps: float, fps: float) -> Fraction:
    stored = Fraction(float(stored_fps)).limit_denominator(_FINEST_RATE)
    return stored / Fraction(float(fps)).limit_denominator(_FINEST_RATE)


def last_step(frames: np.ndarray, pace: Fraction) -> np.ndarray:
    """The last step that begins before each frame ends."""
    if pace == 1:
        return frames
    return ((frames + 1) * pace.denominator - 1) // pace.numerator


def nearest_frame(steps: np.ndarray, pace: Fraction) -> np.ndarray:
    """The frame that begins nearest to each step's beginning. Of two, it is the later."""
    if pace == 1:
        return steps
    return (2 * steps * pace.numerator + pace.denominator) // (2 * pace.denominator)


def steps_nearest_to(frames: np.ndarray, last_frames: np.ndarray, pace: Fraction) -> np.ndarray:
    """The (first, last) steps that take one of these (first, last) frames, where none follows `last_frames`.

    If no step takes them, the first is above the last.
    """

    def first_step_from(frame: np.ndarray) -> np.ndarray:
        return ((2 * frame - 1) * pace.denominator - 1) // (2 * pace.numerator) + 1

    firsts = np.maximum(0, first_step_from(frames[:, 0]))
    final = last_step(last_frames, pace)
    lasts = np.where(frames[:, 1] < last_frames, first_step_from(frames[:, 1] + 1) - 1, final)
    return np.stack([firsts, lasts], axis=1)


def steps_during(frames: np.ndarray, pace: Fraction) -> np.ndarray:
    """The (first, last) steps that share some time with these (first, last) frames."""
    firsts = frames[:, 0] * pace.denominator // pace.numerator
    return np.stack([firsts, last_step(frames[:, 1], pace)], axis=1)


def frames_during(
    steps: np.ndarray, last_frames: np.ndarray, pace: Fraction
) -> tuple[np.ndarray, np.ndarray]:
    """On a new last axis: the frames that each step lasts through, and how much of each frame lies in it.

    A step with fewer frames than the others repeats its last, with a share of 0.
    """
    # Time is counted in whole ticks here, so nothing is rounded.
    frame_ticks = pace.denominator
    step_ticks = pace.numerator
    begins = steps[..., None] * step_ticks
    ends = np.minimum(begins + step_ticks, (last_frames[..., None] + 1) * frame_ticks)
    most_frames = (step_ticks + frame_ticks - 2) // frame_ticks + 1
    frames = begins // frame_ticks + np.arange(most_frames)
    ticks = np.minimum(ends, (frames + 1) * frame_ticks) - np.maximum(begins, frames * frame_ticks)
    return np.minimum(frames, (ends - 1) // frame_ticks), ticks.clip(0) / frame_ticks
