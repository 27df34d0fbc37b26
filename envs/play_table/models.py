"""URDF models of the table and the robot."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import pybullet_data

from playshards.envs.play_table.layout import BUTTON, DRAWER, HANDLE_WIDTH, SLIDER, SWITCH, Mechanism, Vector

Colour = tuple[float, float, float, float]

WOOD: Colour = (0.76, 0.6, 0.42, 1)
DARK_WOOD: Colour = (0.45, 0.3, 0.18, 1)
PALE_WOOD: Colour = (0.93, 0.82, 0.62, 1)
STEEL: Colour = (0.5, 0.53, 0.58, 1)
BLACK: Colour = (0.12, 0.12, 0.14, 1)
TEAL: Colour = (0.1, 0.55, 0.6, 1)
UNLIT: Colour = (0.85, 0.85, 0.85, 1)


class Box(NamedTuple):
    centre: Vector
    size: Vector


class Link(NamedTuple):
    """Boxes of one colour, in table coordinates, that are fixed or move with a mechanism."""

    name: str
    colour: Colour
    boxes: list[Box]
    mechanism: Mechanism | None = None


def _post(mechanism: Mechanism, bottom: float) -> Box:
    x, y, z = mechanism.grip
    top = z + 0.015
    return Box((x, y, (bottom + top) / 2), (HANDLE_WIDTH, HANDLE_WIDTH, top - bottom))


TABLE = [
    Link("floor", (0.72, 0.75, 0.8, 1), [Box((0, 0.5, -0.61), (5, 5, 0.02))]),
    Link("top", WOOD, [Box((0, 0.22, -0.02), (1.0, 0.84, 0.04))]),
    Link(
        "legs",
        DARK_WOOD,
        [Box((x, y, -0.32), (0.05, 0.05, 0.56)) for x in (-0.45, 0.45) for y in (-0.15, 0.59)],
    ),
    Link("cabinet", DARK_WOOD, [Box((-0.32, 0.19, 0.03), (0.17, 0.18, 0.06))]),
    Link(
        "mounts",
        STEEL,
        [
            Box((0, -0.1, 0.004), (0.3, 0.05, 0.008)),
            Box((0.27, -0.04, 0.01), (0.08, 0.08, 0.02)),
            Box((0.3, 0.155, 0.006), (0.06, 0.13, 0.012)),
            Box((0.4, 0.3, 0.03), (0.02, 0.02, 0.06)),
        ],
    ),
    Link("slider", TEAL, [Box((0.1, -0.1, 0.016), (0.08, 0.06, 0.016)), _post(SLIDER, 0.02)], SLIDER),
    Link(
        "drawer",
        PALE_WOOD,
        [
            Box((-0.32, 0.175, 0.006), (0.15, 0.17, 0.006)),
            Box((-0.392, 0.175, 0.026), (0.006, 0.17, 0.046)),
            Box((-0.248, 0.175, 0.026), (0.006, 0.17, 0.046)),
            Box((-0.32, 0.091, 0.028), (0.16, 0.008, 0.05)),
            _post(DRAWER, 0.02),
        ],
        DRAWER,
    ),
    Link("button", BLACK, [Box((0.27, -0.04, 0.03), (0.05, 0.05, 0.02))], BUTTON),
    Link("switch", BLACK, [_post(SWITCH, 0.012)], SWITCH),
    Link("lightbulb", UNLIT, [Box((0.4, 0.3, 0.09), (0.06, 0.06, 0.06))]),
    Link("led", UNLIT, [Box((0.38, -0.04, 0.015), (0.05, 0.08, 0.03))]),
]
LINKS = {link.name: index for index, link in enumerate(TABLE)}


def _numbers(values: tuple[float, ...]) -> str:
    return " ".join(map(str, values))


def _inertial(mass: float, moment: float) -> str:
    inertia = f'<inertia ixx="{moment}" iyy="{moment}" izz="{moment}" ixy="0" ixz="0" iyz="0"/>'
    return f'<inertial><mass value="{mass}"/>{inertia}</inertial>'


def _link_urdf(link: Link) -> str:
    material = f'<material name="{link.name}"><color rgba="{_numbers(link.colour)}"/></material>'
    shapes = ""
    for centre, size in link.boxes:
        shape = f'<origin xyz="{_numbers(centre)}"/><geometry><box size="{_numbers(size)}"/></geometry>'
        shapes += f"<visual>{shape}{material}</visual><collision>{shape}</collision>"
    kind = "fixed"
    motion = ""
    if link.mechanism:
        kind = "prismatic"
        motion = (
            f'<axis xyz="{_numbers(link.mechanism.axis)}"/>'
            f'<limit lower="0" upper="{link.mechanism.travel}" effort="100" velocity="1"/>'
        )
    return (
        f'<link name="{link.name}">{_inertial(0.2, 1e-3)}{shapes}</link>'
        f'<joint name="{link.name}_joint" type="{kind}"><parent link="base"/><child link="{link.name}"/>'
        f"{motion}</joint>"
    )


def table_urdf() -> str:
    base = f'<link name="base">{_inertial(0, 0)}</link>'
    return f'<robot name="table">{base}{"".join(map(_link_urdf, TABLE))}</robot>'


def panda_urdf() -> str:
    """PyBullet's Panda, drawn with its collision meshes: the CPU renderer's time goes into triangles."""
    folder = Path(pybullet_data.getDataPath()) / "franka_panda"
    robot = ElementTree.parse(folder / "panda.urdf").getroot()
    for mesh in robot.iter("mesh"):
        mesh.set("filename", str(folder / "meshes" / "collision" / Path(mesh.attrib["filename"]).name))
    return ElementTree.tostring(robot, encoding="unicode")


def load_fixed(bullet: Any, urdf: str, **placement: Any) -> int:
    """Load URDF text as a body with a fixed base. PyBullet reads only files."""
    with tempfile.TemporaryDirectory(prefix="play_table_") as folder:
        path = Path(folder) / "model.urdf"
        path.write_text(urdf, encoding="utf-8")
        return bullet.loadURDF(str(path), useFixedBase=True, **placement)
