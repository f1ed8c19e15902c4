from recipes import Diary

from torchferry import Recipe


def test_events_and_counters():
    diary = Diary()
    recipe = Recipe(lambda batch: None, [1, 2], callbacks=[diary])
    recipe.run(steps=3)
    assert diary.entries == [
        ("run_start", 0, 0, 0),
        ("epoch_start", 0, 0, 0),
        ("batch_start", 0, 0, 0),
        ("batch_end", 0, 1, 1),
        ("batch_start", 0, 1, 1),
        ("batch_end", 0, 2, 2),
        ("epoch_end", 1, 2, 2),
        ("epoch_start", 1, 0, 2),
        ("batch_start", 1, 0, 2),
        ("batch_end", 1, 1, 3),
        ("run_end", 1, 1, 3),
    ]
