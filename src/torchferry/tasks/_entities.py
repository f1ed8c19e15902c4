"""`Entities`: the names in a text."""

from typing import Any

from torchferry.tasks._loading import load
from torchferry.tasks._pretrained import Call, PipelineTask, check_options
from torchferry.tasks._rows import texts_of
from torchferry.tasks._windows import OVERLAP, WINDOWED


class Entities(PipelineTask):
    """Gives each text a list of `entity_group`, `score`, `word`, `start` and `end`.

    A text of any length is searched whole. Where the tokenizer marks the parts of a word, as
    BERT's does, an entity is made of whole words.
    """

    def __init__(self, model: Any, **options: Any) -> None:
        pipeline = load(model, options, "token-classification")
        check_options(options, ["aggregation_strategy", "ignore_labels", "stride", "max_length"])
        super().__init__(pipeline, {}, options)

    def _prepare(self, rows: list[Any]) -> Call:
        vocabulary = self.tokenizer.backend_tokenizer.model
        strategy = "first" if getattr(vocabulary, "continuing_subword_prefix", None) else "simple"
        stride = int(OVERLAP * self.tokenizer.model_max_length)
        texts = [texts_of(row, 1)[0] for row in rows]
        return self._preprocess(texts, len(rows), aggregation_strategy=strategy, stride=stride)

    def _run(self, call: Call) -> dict[str, Any]:
        finish, counts = call
        entities = finish()
        self.counts[WINDOWED] += sum(windows > 1 for windows in counts)
        return {"output": entities}
