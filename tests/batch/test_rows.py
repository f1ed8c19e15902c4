import pytest
import torch

import torchferry as ferry

t = torch.arange(6.0).reshape(3, 2)


@pytest.mark.parametrize("count", [ferry.find_batch_size, lambda batch: len(ferry.unbatch(batch))])
@pytest.mark.parametrize("size", [4, 5])
def test_a_list_is_rows_unless_it_is_the_whole_batch(count, size):
    images, targets = [torch.ones(3, 4, 4), torch.ones(3, size, size)], [{"n": 1}, {"n": 2}]
    for batch in ({"x": images}, (images, targets), [images, targets], targets, ferry.Rows(images)):
        assert count(batch) == 2
    assert count(images) == count(tuple(images)) == count([t, t[:, 0]]) == 3


def test_find_device_looks_into_modules():
    assert ferry.find_device(("a", torch.nn.Linear(1, 1, device="meta"))).type == "meta"


def test_finders_refuse_an_empty_batch():
    for find in (ferry.find_batch_size, ferry.find_device, ferry.first_leaf):
        with pytest.raises(ValueError, match="no "):
            find({"x": ()})


def views(group, rows, target=0.0):
    return group([torch.ones(rows, 3), torch.zeros(rows, 3)]), torch.full((rows,), target)


def mean_target(batches):
    return ferry.Recipe(lambda batch: {"mean": batch[1].mean()}, batches).run(1).metrics["mean"]


def test_views_in_a_tuple_or_from_default_collation_are_fields():
    assert [ferry.find_batch_size(views(tuple, rows)) for rows in (1, 2, 5)] == [1, 2, 5]
    assert len(ferry.unbatch(views(tuple, 5))) == 5
    assert mean_target([views(tuple, 4), views(tuple, 1, 10.0)]) == 2
    items = [([t[0], t[1]], target) for target in (0.0, 0.0, 0.0, 0.0, 10.0)]
    assert mean_target(torch.utils.data.DataLoader(items, 4)) == 2


@pytest.mark.parametrize("use", [ferry.find_batch_size, ferry.unbatch, lambda b: mean_target([b])])
def test_views_in_a_list_are_refused_rather_than_miscounted(use):
    with pytest.raises(ValueError, match="in a tuple"):
        use(views(list, 5))


def test_a_supervised_batch_is_counted_by_its_target():
    batches = iter([views(list, 4), views(list, 1, 10.0)])
    found = ferry.evaluate(lambda pair: pair[1][:, 0], batches, loss=torch.nn.L1Loss())
    assert found["loss"] == 2
