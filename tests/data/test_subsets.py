import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

from rondel.data import FrameDataset, Loader, split


def seen(loader):
    return torch.cat(list(loader)).tolist()


@pytest.mark.parametrize(("length", "held"), [(2, 1), (21, 2), (3000, 300)])
def test_a_split_is_seeded_and_no_loader_can_mix_its_sides(length, held):
    train, validation = split(range(length), 0.1, seed=3)
    torch.manual_seed(length)
    assert list(validation) == list(split(range(length), 0.1, seed=3)[1]) and len(validation) == held
    assert sorted([*train, *validation]) == list(range(length))
    assert seen(Loader(train, 50, shuffle=False)) == seen(DataLoader(train, 50)) == list(train)
    ranks = [seen(Loader(train, 50, rank=rank, world_size=2)) for rank in range(2)]
    assert {*ranks[0], *ranks[1]} == set(train)
    assert length == 2 or list(validation) != list(split(range(length), 0.1, seed=4)[1])


def test_a_split_of_a_trillion_items_holds_no_list_of_them():
    train, _ = split(range(10**12))
    assert len(train) == 9 * 10**11 and len(pickle.dumps(train)) < 500
    assert len(set(next(iter(Loader(train, 100))).tolist())) == 100


def test_no_video_has_clips_on_two_sides(write, tmp_path):
    for video in range(10):
        write.video(f"class{video % 2}/{video}", [video] * (3 + video))
    rest, test = split(dataset := FrameDataset(tmp_path, 2, stride=1), 0.2)
    parts = [*split(rest, 0.25), test]
    videos = [{int(clip.max()) for clip, _ in part} for part in parts]
    assert list(map(len, videos)) == [6, 2, 2] and set.union(*videos) == set(range(10))
    assert sum(map(len, parts)) == len(dataset)


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_subsets_nest_and_their_indices_are_checked(form):
    nested = Subset(Subset(range(10), form([9, -2, 0, 3])), form([1, 1, -1]))
    assert seen(Loader(nested, 2, shuffle=False)) == [8, 8, 3]
    with pytest.raises(IndexError, match="index 10, outside its dataset of 10"):
        seen(Loader(Subset(range(10), form([10]))))


@pytest.mark.parametrize(("length", "share"), [(10, 0), (10, 1), (10, 20), (10, float("nan")), (1, 0.5)])
def test_a_split_that_would_leave_a_side_empty_is_refused(length, share):
    with pytest.raises(ValueError):
        split(range(length), share)
