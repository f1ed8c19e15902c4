"""A pretrained model made ready to learn classes: its inputs, its frozen part and its head."""

import copy
import json
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchferry import read
from torchferry._batch.rows import Rows
from torchferry._finetune.labels import Example
from torchferry._predict.api import predict
from torchferry._train.optimizer import optimizer_step
from torchferry.tasks._loading import quietly, tasks_of
from torchferry.tasks._tokens import split_into_windows, window_size

_BERTS = ("bert", "roberta", "xlm-roberta", "camembert", "distilbert")
_CROP = 0.875  # A processor may scale an image to its size over this, and crop it.
_PROBE_ROWS = 20_000
_INVERSE_PENALTY = 10  # scikit-learn's C, for features at a mean distance of 1 from their centre.


def is_for_images(name: str) -> bool:
    tasks_of(name, None)  # It refuses a model that has code of its own.
    with quietly() as hf:
        kind = type(hf.AutoConfig.from_pretrained(name, trust_remote_code=False))
    if kind in hf.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return False
    if kind in hf.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        return True
    raise ValueError(f"{name!r} is a {kind.model_type}, which classifies neither text nor images.")


class Network:
    """`model` is a transformers classifier, and `processor` its tokenizer or image processor."""

    def __init__(self, name: str, classes: list[str], takes_images: bool) -> None:
        self._takes_images = takes_images
        self._pooled_layers: Any = None  # Of a sentence encoder that takes the mean of its tokens.
        self._numbers = {label: number for number, label in enumerate(classes)}
        with quietly() as hf:
            kinds = hf.AutoModelForSequenceClassification, hf.AutoTokenizer
            if takes_images:
                kinds = hf.AutoModelForImageClassification, hf.AutoImageProcessor
            self.processor = kinds[1].from_pretrained(name, trust_remote_code=False)
            self.model, loaded = kinds[0].from_pretrained(
                name,
                id2label=dict(enumerate(classes)),
                label2id=self._numbers,
                problem_type="single_label_classification",
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
            pooling = hf.utils.cached_file(
                name, "1_Pooling/config.json", _raise_exceptions_for_missing_entries=False
            )
        for key in sorted(loaded["missing_keys"]):
            if key.startswith(f"{self.model.base_model_prefix}.") and "pooler." not in key:
                raise ValueError(f"{name!r} lacks {key}, so part of the model would be random.")
        self.head = _linear_layers(self.model)[-1]
        self._freeze_lower_part()
        if takes_images:
            self.model.to(memory_format=torch.channels_last)
            return
        tokenizer, config = self.processor, self.model.config
        if len(tokenizer) - len(tokenizer.get_added_vocab()) <= 1:
            raise ValueError(f"{name!r} has no tokenizer files. Save them with save_pretrained.")
        tokenizer.model_max_length = window_size(self.model, tokenizer)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        config.pad_token_id = tokenizer.pad_token_id
        modes = json.loads(Path(pooling).read_bytes()) if pooling else {}
        is_mean = modes.get("pooling_mode_mean_tokens") or modes.get("pooling_mode") == "mean"
        if is_mean and config.model_type in _BERTS:
            self._pooled_layers = next(m for m in self.model.modules() if type(m) is nn.ModuleList)
            # The layer before the head is untrained. This passes the mean through its tanh or ReLU.
            dense = _linear_layers(self.model)[-2].requires_grad_(False)
            nn.init.eye_(dense.weight).mul_(0.25)
            dense.bias.fill_(config.model_type == "distilbert")

    def _freeze_lower_part(self) -> None:
        """Freeze the layers nearest the input, and batch norm, and put those in eval mode."""
        weights = list(self.model.base_model.parameters())
        for weight in weights[: len(weights) * 3 // 4 if self._takes_images else len(weights) // 2]:
            weight.requires_grad_(False)
        for layer in self.model.train().modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.requires_grad_(False)
            if (own := list(layer.parameters())) and not any(w.requires_grad for w in own):
                layer.eval()

    def data(self, examples: list[Example], reading: dict[str, Any]) -> tuple[Any, Tensor]:
        """Return the inputs and class numbers. A long text has a row for each of its windows."""
        if self._takes_images:
            labels = [self._numbers[example.label] for example in examples]
            sides = dict(getattr(self.processor, "size", ())).values()
            size = round(max(sides, default=0) / _CROP) or None  # Large photos then decode faster.
            options: dict[str, Any] = {"size": size} | reading
            files = [example.input for example in examples]
            return read.images(files, **options), torch.tensor(labels)
        tokenizer, windows, labels = self.processor, [], []
        special = tokenizer.num_special_tokens_to_add(len(examples[0].input) == 2)
        for example in examples:
            own = split_into_windows(example.input, tokenizer, tokenizer.model_max_length - special)
            windows += [texts for texts, _ in own]
            labels += [self._numbers[example.label]] * len(own)
        tokens = tokenizer(*map(list, zip(*windows, strict=True)), truncation=True)
        rows = [dict(zip(tokens, row, strict=True)) for row in zip(*tokens.values(), strict=True)]
        return Rows(rows, length=lambda row: len(row["input_ids"])), torch.tensor(labels)

    def collate(self, rows: list[Any]) -> dict[str, Tensor]:
        if not self._takes_images:
            return dict(self.processor.pad(rows, return_tensors="pt"))
        return dict(self.processor(rows, input_data_format="channels_first", return_tensors="pt"))

    def logits(self, model: nn.Module, batch: dict[str, Tensor]) -> Any:
        """Run the model. BERT's head reads the first token, so that gets an encoder's mean."""
        if self._pooled_layers is None:
            return model(**batch).logits

        def pool(layer: nn.Module, args: Any, tokens: Tensor) -> Tensor:
            total = (tokens * batch["attention_mask"][..., None]).sum(1, keepdim=True)
            return nn.functional.layer_norm(total, total.shape[-1:])

        with self._pooled_layers[-1].register_forward_hook(pool):
            return model(**batch).logits

    def save(self, folder: Path) -> None:
        """Write a folder from which plain transformers computes what `logits` does."""
        if self._pooled_layers is not None:
            self._pooled_layers.append(_mean_pooling_like(self._pooled_layers[-1]))
            self.model.config.num_hidden_layers += 1
        with quietly():
            self.model.to(memory_format=torch.contiguous_format).save_pretrained(folder)
            self.processor.save_pretrained(folder)

    def fit_head(self, examples: list[Example], reading: dict[str, Any]) -> None:
        """Set the last layer to a logistic regression on what it gets from a sample of the rows."""
        most = _PROBE_ROWS // len(self._numbers) + 1 if len(examples) > _PROBE_ROWS else _PROBE_ROWS
        seen: Counter[str] = Counter()
        sample = []
        for example in sorted(examples, key=lambda example: example.key):
            seen[example.label] += 1
            if seen[example.label] <= most:
                sample.append(example)
        inputs, labels = self.data(sample, reading)
        with self.head.register_forward_hook(lambda layer, args, output: args[0]):
            features = predict(
                self.model,
                inputs,
                prepare=self.collate,
                call=self.logits,
                device="auto",
                tensors=True,
                distributed=True,
            )
        regression = _logistic_regression(features, labels, self.head.bias is not None)
        self.head.load_state_dict(regression, strict=False)


def _linear_layers(module: nn.Module) -> list[Any]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Linear)]


def _mean_pooling_like(layer: nn.Module) -> nn.Module:
    """Return a transformer layer whose attention is uniform, and gives each token the mean."""
    layer = copy.deepcopy(layer).requires_grad_(False)
    for name, weight in layer.named_parameters():
        weight.fill_(name.endswith("weight") and weight.ndim == 1)  # Layer norm's scale is 1.
    _, _, value, output, *_ = _linear_layers(layer)
    nn.init.eye_(value.weight)
    nn.init.eye_(output.weight).mul_(1000)  # It drowns the token's own vector, and fits float16.
    return layer


@torch.enable_grad()
def _logistic_regression(features: Tensor, labels: Tensor, has_bias: bool) -> dict[str, Tensor]:
    centre = features.mean(0) * has_bias
    scale = (features - centre).norm(dim=1).mean().clamp_min(1e-12)
    scaled = (features - centre) / scale
    weight = features.new_zeros(int(labels.max()) + 1, len(centre), requires_grad=True)
    bias = features.new_zeros(len(weight), requires_grad=has_bias)
    solver = torch.optim.LBFGS([weight, bias], max_iter=60, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        total = nn.functional.cross_entropy(scaled @ weight.T + bias, labels, reduction="sum")
        return total + weight.square().sum() / (2 * _INVERSE_PENALTY)

    optimizer_step(solver, loss)
    return {"weight": weight / scale, "bias": bias - weight @ centre / scale}
