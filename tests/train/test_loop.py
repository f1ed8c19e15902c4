from recipes import Diary

from torchferry import Recipe


def test_limits_are_totals_over_runs():
    diary = Diary()
    recipe = Recipe(lambda batch: None, [1, 2], callbacks=[diary])
    recipe.run(steps=3)
    assert (recipe.run(2).steps_done, recipe.run(2).steps_done, recipe.run(steps=6).epoch) == (
        4,
        4,
        3,
    )
