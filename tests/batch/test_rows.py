import pytest
import torch

import torchferry as ferry

t = torch.arange(6.0).reshape(3, 2)


def test_find_batch_size_tells_samples_from_fields():
    images = [torch.ones(3, 4, 4), torch.ones(3, 5, 5)]
    assert ferry.find_batch_size(images) == ferry.find_batch_size({"x": images}) == 2
    assert ferry.find_batch_size([[t, t], t[:, 0]]) == 3


def test_find_device_looks_into_modules():
    assert ferry.find_device(("a", torch.nn.Linear(1, 1, device="meta"))).type == "meta"


def test_finders_refuse_an_empty_batch():
    for find in (ferry.find_batch_size, ferry.find_device, ferry.first_leaf):
        with pytest.raises(ValueError, match="no "):
            find({"x": ()})


def test_two_views_are_fields_and_not_two_rows():
    def batch(rows, target):
        return [torch.ones(rows, 3), torch.zeros(rows, 3)], torch.full((rows,), target)

    assert [ferry.find_batch_size(batch(rows, 0.0)) for rows in (1, 2, 5)] == [1, 2, 5]
    assert len(ferry.unbatch(batch(5, 0.0))) == 5
    recipe = ferry.Recipe(lambda batch: {"mean": batch[1].mean()}, [batch(4, 0.0), batch(1, 10.0)])
    assert recipe.run(1).metrics["mean"] == 2


@pytest.mark.parametrize("count", [ferry.find_batch_size, lambda batch: len(ferry.unbatch(batch))])
def test_images_that_could_be_sequences_warn(count):
    batch = [torch.ones(3, 10, 16), torch.ones(3, 12, 16)]
    with pytest.warns(UserWarning, match="could be fields"):
        assert count(batch) == 2
    assert (count(tuple(batch)), count(ferry.Rows(batch))) == (3, 2)
