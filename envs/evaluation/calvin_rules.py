"""Which of CALVIN's tasks can be done in which situation, and what it leaves behind."""

import functools
from typing import NamedTuple

COLOURS = ("red", "blue", "pink")
SHELVES = ("slider_right", "slider_left")


class Situation(NamedTuple):
    """The table in words. CALVIN hashes the values in this order and spelling."""

    led: int
    lightbulb: int
    slider: str
    drawer: str
    red_block: str
    blue_block: str
    pink_block: str
    grasped: int = 0

    @property
    def places(self) -> dict[str, str]:
        return dict(zip(COLOURS, (self.red_block, self.blue_block, self.pink_block)))

    def blocks_at(self, *places: str) -> list[str]:
        return [colour for colour, place in self.places.items() if place in places]

    def moved(self, places: dict[str, str]) -> "Situation":
        red, blue, pink = after = tuple((self.places | places).values())
        return self._replace(red_block=red, blue_block=blue, pink_block=pink, grasped=int("grasped" in after))


# Each task's category, of which a chain has no two. Random draws index this order.
CATEGORIES = {
    **{
        f"{verb}_{colour}_block_{side}": "shift"
        for verb in ("rotate", "push")
        for colour in COLOURS
        for side in ("right", "left")
    },
    **dict.fromkeys(("move_slider_left", "move_slider_right"), "slider"),
    **dict.fromkeys(("open_drawer", "close_drawer"), "drawer"),
    **{
        f"lift_{colour}_block_{place}": f"lift from {place}"
        for colour in COLOURS
        for place in ("table", "slider", "drawer")
    },
    **dict.fromkeys(("place_in_slider", "place_in_drawer"), "place"),
    "stack_block": "stack",
    "unstack_block": "unstack",
    **{f"turn_{state}_{light}": "light" for light in ("lightbulb", "led") for state in ("on", "off")},
    "push_into_drawer": "push in",
}


@functools.cache
def after(now: Situation | None, task: str) -> Situation | None:
    """The situation that `task` leads to, or None if it cannot be done or could end in two ways."""
    if now is None:
        return None
    if now.grasped:
        return _with_a_block(now, task)
    return _with_empty_hand(now, task)


def _with_a_block(now: Situation, task: str) -> Situation | None:
    (held,) = now.blocks_at("grasped")
    on_table = now.blocks_at("table")
    if task == "place_in_slider":
        return now.moved({held: f"slider_{now.slider}"})
    if task == "place_in_drawer" and now.drawer == "open":
        return now.moved({held: "drawer"})
    if task == "stack_block" and len(on_table) == 1:
        return now.moved({held: "stacked", on_table[0]: "stacked"})
    return None


def _with_empty_hand(now: Situation, task: str) -> Situation | None:
    match task.split("_"):
        case ["rotate" | "push", colour, "block", _] if now.places[colour] == "table":
            return now
        case ["move", "slider", side] if now.slider != side:
            return now._replace(slider=side)
        case ["open", "drawer"] if now.drawer == "closed":
            return now._replace(drawer="open")
        case ["close", "drawer"] if now.drawer == "open":
            return now._replace(drawer="closed")
        case ["turn", state, "led"] if now.led != (state == "on"):
            return now._replace(led=1 - now.led)
        case ["turn", state, "lightbulb"] if now.lightbulb != (state == "on"):
            return now._replace(lightbulb=1 - now.lightbulb)
        case ["lift", colour, "block", place] if _within_reach(now, now.places[colour]) == place:
            return now.moved({colour: "grasped"})
        case ["unstack", "block"] if stack := now.blocks_at("stacked"):
            return now.moved(dict.fromkeys(stack, "table"))
        case ["push", "into", "drawer"] if now.drawer == "open" and len(now.blocks_at(*SHELVES)) == 2:
            return next((now.moved({colour: "drawer"}) for colour in now.blocks_at("table")), None)
    return None


def _within_reach(now: Situation, place: str) -> str | None:
    """What a block at `place` would be lifted from, unless the sliding door or the drawer hides it."""
    if place == f"slider_{now.slider}" or (place == "drawer" and now.drawer == "closed"):
        return None
    if place in SHELVES:
        return "slider"
    return place
