import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock, call

import pytest
import torch

from playshards.envs import PreprocessAgent


@pytest.fixture
def inner():
    agent = Mock()
    agent.act.return_value = SimpleNamespace(replay_elements={"kept": 1})
    agent.update_summaries.return_value = [SimpleNamespace(name="inner", value=0)]
    return agent


def summaries_of(agent):
    return {each.name: each for each in agent.update_summaries()}


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [-1, -0.6, 1]), ({"norm_type": "imagenet"}, [0, 0.2, 1]), ({"norm_rgb": False}, [0, 51, 255])],
)
def test_rgb_is_normalised_for_the_agent_and_mapped_back_for_the_log(inner, options, expected):
    agent = PreprocessAgent(inner, **options)
    pixels = torch.tensor([0, 51, 255], dtype=torch.uint8)
    observation = {"front_rgb": pixels, "depth": pixels}
    result = agent.act(5, observation, True)
    agent.update(6, observation)
    for given in (inner.act.call_args.args[1], inner.update.call_args.args[1]):
        torch.testing.assert_close(given["front_rgb"], torch.tensor(expected, dtype=torch.float32))
        torch.testing.assert_close(given["depth"], pixels.float())
    assert inner.act.call_args.args[::2] == (5, True)
    assert result.replay_elements == {"kept": 1, "demo": False}
    assert observation["front_rgb"] is pixels and pixels.tolist() == [0, 51, 255]
    torch.testing.assert_close(summaries_of(agent)["inputs/front_rgb"].value, torch.tensor([0, 0.2, 1]))


def test_update_drops_axis_one_only_where_it_is_a_spare_one(inner):
    shapes = {"spare": (4, 1, 3), "flat": (4, 1), "time": (4, 2, 3)}
    result = PreprocessAgent(inner).update(0, {key: torch.zeros(shape) for key, shape in shapes.items()})
    given = inner.update.call_args.args[1]
    assert {key: value.shape for key, value in given.items()} == {**shapes, "spare": (4, 3)}
    assert result is inner.update.return_value


def test_summaries(inner):
    agent = PreprocessAgent(inner)
    state, cloud = torch.tensor([[1.0, 2], [3, 6]]), torch.rand(2, 3, 3, 4, 5)
    sample = {
        "demo": torch.tensor([True, False]),
        "timeout": torch.tensor([True, True]),
        "left_low_dim_state": state,
        "left_low_dim_state_tp1": state + 1,
        "wrist_point_cloud": cloud,
        "sampling_probabilities": torch.tensor([0.25, 0.75]),
    }
    agent.update(0, sample)
    summaries = summaries_of(agent)
    assert [(name, type(each).__name__) for name, each in summaries.items()] == [
        ("inputs/demo_proportion", "ScalarSummary"),
        ("inputs/timeouts", "ScalarSummary"),
        ("inputs/left_low_dim_state", "HistogramSummary"),
        ("inputs/left_low_dim_state_tp1", "HistogramSummary"),
        ("inputs/left_low_dim_state_mean", "ScalarSummary"),
        ("inputs/left_low_dim_state_min", "ScalarSummary"),
        ("inputs/left_low_dim_state_max", "ScalarSummary"),
        ("inputs/wrist_point_cloud", "ImageSummary"),
        ("replay/priority", "HistogramSummary"),
        ("inner", "SimpleNamespace"),
    ]
    scalars = [each.value.item() for each in summaries.values() if type(each).__name__ == "ScalarSummary"]
    assert scalars == [0.5, 1, 3, 1, 6]
    tiled = summaries["inputs/wrist_point_cloud"].value
    assert tiled.shape == (2, 3, 4, 15)
    assert torch.equal(tiled[..., 5:10], cloud[:, 1])


def test_before_any_update_only_the_inner_summaries_come(inner):
    assert list(summaries_of(PreprocessAgent(inner))) == ["inner"]


def test_the_rest_passes_through(inner):
    agent = PreprocessAgent(inner)
    agent.build(True, "cpu")
    agent.load_weights("a")
    agent.save_weights("b")
    agent.reset()
    assert agent.act_summaries() is inner.act_summaries.return_value
    assert inner.mock_calls[:4] == [
        call.build(True, "cpu"),
        call.load_weights("a"),
        call.save_weights("b"),
        call.reset(),
    ]


def test_bad_input_is_named(inner):
    with pytest.raises(ValueError, match="'unit'"):
        PreprocessAgent(inner, norm_type="unit")
    with pytest.raises(TypeError, match="lang_goal"):
        PreprocessAgent(inner).act(0, {"lang_goal": "open the drawer"})


@pytest.mark.parametrize(
    ("module", "owner"),
    [("agents/agent", "yarr.agents.agent"), ("feeds", "playshards.envs.preprocess_agent")],
)
@pytest.mark.slow
def test_yarr_classes_are_used_where_they_exist_and_its_namesake_is_ignored(tmp_path, module, owner):
    path = tmp_path / "yarr" / f"{module}.py"
    path.parent.mkdir(parents=True)
    path.write_text("".join(f"class {kind}Summary: pass\n" for kind in ("Scalar", "Histogram", "Image")))
    code = "from playshards.envs.preprocess_agent import ImageSummary; print(ImageSummary.__module__)"
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip() == owner


def test_a_norm_type_without_an_effect_warns():
    with pytest.warns(UserWarning, match="no effect unless norm_rgb"):
        PreprocessAgent(None, norm_rgb=False, norm_type="imagenet")
