import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs

from sb3_recurrent import GridExtractor, RecurrentPPO, RecurrentSAC
from sb3_recurrent.spaces.grids import Grid
from tests.deploy.helpers import Noise

QUICK = {"n_steps": 8, "early_steps": 0, "n_epochs": 1, "seed": 0}


def box(shape, dtype=np.float32, high=1):
    return spaces.Box(0, high, shape, dtype)


def extractor_for(space, **options):
    torch.manual_seed(0)
    return GridExtractor(space, **options)


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((10, 10, 4), (10, 10, 4)),
        ((4, 10, 10), (10, 10, 4)),
        ((3, 3, 20), (3, 3, 20)),
        ((20, 3, 3), (3, 3, 20)),
        ((2, 6, 7), (6, 7, 2)),
        ((6, 7, 2), (6, 7, 2)),
        ((6, 7), (6, 7, 1)),
    ],
)
def test_the_layout_follows_the_shape(shape, layout):
    assert Grid.of(box(shape))[:3] == layout


@pytest.mark.parametrize(("dtype", "high"), [(np.float32, 1), (np.int64, 5), (bool, 1)])
def test_either_channel_order_gives_the_same_features(dtype, high):
    grids = torch.randint(high + 1, (3, 5, 5, 5), generator=torch.Generator().manual_seed(0)).float()
    last, first = (extractor_for(box((5, 5, 5), dtype, high), channels_last=flag) for flag in (True, False))
    torch.testing.assert_close(last(grids), first(grids.permute(0, 3, 1, 2)))
    assert not torch.allclose(last(grids), first(grids), atol=1e-3)


def test_the_last_features_say_which_patterns_occur_and_the_first_where():
    boards = torch.zeros(3, 15, 15)
    boards[0, 4, 4:6] = boards[1, 9, 7:9] = boards[2, 4:6, 4] = torch.tensor([1.0, 2.0])
    here, there, turned = extractor_for(box((15, 15), np.int64, 2))(boards)
    torch.testing.assert_close(here[64:], there[64:])
    assert not torch.allclose(here[:64], there[:64], atol=1e-3) and not torch.allclose(here[64:], turned[64:], atol=1e-3)


def test_kinds_survive_sb3s_division_of_images():
    image, grids = box((3, 7, 7), np.uint8, 255), torch.arange(294).reshape(2, 3, 7, 7) % 256
    as_numbers = extractor_for(box((3, 7, 7), np.int64, 255))(grids.float())
    torch.testing.assert_close(extractor_for(image)(preprocess_obs(grids, image)), as_numbers)


def test_each_kind_in_each_channel_has_a_row_of_its_own():
    extractor = extractor_for(spaces.Box(-1, 2, (3, 3, 2), np.int8))
    extractor(torch.tensor([-1.0, 1.0]).expand(1, 3, 3, 2)).sum().backward()
    assert extractor.encoders[0].embedding.weight.grad.any(1).nonzero().ravel().tolist() == [0, 4 + 2]


def test_a_large_grid_is_halved_before_the_dense_layer():
    extractor = extractor_for(box((50, 70)))
    assert extractor.encoders[0].dense.in_features == 13 * 18 * 16
    assert extractor(torch.zeros(2, 50, 70)).shape == (2, extractor.features_dim)


@pytest.mark.parametrize(
    ("space", "is_chosen"),
    [
        (box((10, 10, 4), bool), True),
        (box((15, 15)), True),
        (box((3, 3, 3), np.uint8, 255), True),
        (box((7, 9, 3), np.uint8, 255), True),
        (box((8, 8), np.int64, 1000), True),
        (spaces.MultiBinary((8, 8)), True),
        (spaces.MultiDiscrete(np.full((3, 3), 3), start=np.full((3, 3), -1)), True),
        (box((4, 11, 11), high=np.inf), True),
        (box((5, 5)), False),
        (box((10, 8), high=500), False),
        (box((8, 8), high=np.inf), False),
        (box((8, 8), high=np.tile(np.arange(1, 9, dtype=np.float32), (8, 1))), False),
        (box((30, 8)), False),
        (box((1, 3), np.int64, 9), False),
        (box((36, 36, 3), np.uint8, 255), False),
    ],
)
def test_auto_chooses_it_for_boards_and_kinds_but_not_for_tables(space, is_chosen):
    model = RecurrentPPO.auto(Noise(space), **QUICK)
    assert (type(model.policy.features_extractor) is GridExtractor) == is_chosen
    if is_chosen:
        assert model.learn(8).predict(space.sample(), episode_start=True)[0] in model.action_space


def test_cells_share_their_statistics_and_a_table_beside_them_keeps_its_own(tmp_path):
    levels = np.ones((2, 8, 8), np.float32) * np.float32([10, 1000])[:, None, None]
    space = spaces.Dict(map=spaces.Box(levels - 1, levels + 1), table=box((5, 5)))
    model = RecurrentSAC.auto(Noise(space), learning_starts=8, batch_size=16, buffer_size=500).learn(16)
    model.save(tmp_path / "model")
    moments = RecurrentSAC.load(tmp_path / "model").policy.observation_adapter.running_moments()
    np.testing.assert_allclose((moments["map"].origin + moments["map"].mean).ravel(), [10, 1000], atol=0.2)
    assert moments["table"].mean.shape == (5, 5)


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        (box((9,)), {}, "two or three axes"),
        (spaces.Dict(map=box((8, 8))), {"keys": ["mapp"]}, "Did you mean `map`"),
        (box((7, 7, 3), np.uint8, 255), {"channels_last": True}, "Leave out `channels_last`"),
        (box((8, 8)), {"n_filters": 0}, "n_filters"),
    ],
)
def test_bad_arguments_are_named(space, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        RecurrentPPO.auto(
            Noise(space), policy_kwargs={"features_extractor_class": GridExtractor, "features_extractor_kwargs": options}
        )
