"""`Generate`: a language model's answer to each row."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry import tree
from torchferry._base.options import check_integer, require
from torchferry._convert.devices import free_memory, is_accelerator
from torchferry.tasks._language import LanguageTask, Tokens
from torchferry.tasks._pretrained import check_options

TRUNCATED = "ran out of tokens"
_CPU_CACHE_BYTES = 2**30
_MOST_ROWS = 256
# What our loop does, whatever the model's own settings are.
_GREEDY: Any = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "use_cache": True}
_GREEDY |= dict.fromkeys(["max_length", "forced_eos_token_id", "cache_implementation"])
# Others of the library's options need another loop, or would see a row's neighbours or padding.
_OPTIONS = (
    *("top_k", "top_p", "min_p", "typical_p", "repetition_penalty", "no_repeat_ngram_size"),
    *("suppress_tokens", "bad_words_ids", "sequence_bias", "forced_bos_token_id"),
    *("min_new_tokens", "stop_strings", "eos_token_id"),
)


class Decoding(LanguageTask):
    """Runs the library's `generate` with a loop of our own, which rows leave when they end."""

    generates = True

    def __init__(self, model: Any, arguments: dict[str, Any], options: dict[str, Any]) -> None:
        self._answer_tokens = check_integer("max_new_tokens", arguments["max_new_tokens"])
        super().__init__(model, arguments, options)
        check_options(options, type(self), _OPTIONS)
        self._options = options | _GREEDY | {"max_new_tokens": self._answer_tokens}
        if stops := options.get("stop_strings", self.module.generation_config.stop_strings):
            stop = require("transformers", "tasks").StopStringCriteria(self.tokenizer, stops)
            self._options |= {"stop_strings": None, "stopping_criteria": [stop]}
        self._options |= {"eos_token_id": self._ends, "pad_token_id": self._ends[0]}

    def batch_size(self, length: int | None = None) -> int:
        """As many rows as have room for the keys and values of their prompts and answers."""
        config = self.module.config.get_text_config(decoder=True)
        heads = getattr(config, "num_attention_heads", 1)
        cached_heads = getattr(config, "num_key_value_heads", None) or heads
        width = config.num_hidden_layers * config.hidden_size * cached_heads // heads
        row_bytes = 2 * width * self.module.dtype.itemsize * (length or self._window)
        memory = free_memory(self.device) // 4 if is_accelerator(self.device) else _CPU_CACHE_BYTES
        return int(min(max(memory // row_bytes, 1), _MOST_ROWS))

    def _generate(self, prompts: list[Tokens], guide: Any = None) -> list[tuple[str, bool]]:
        """Return each answer, and whether it ran out of tokens. `guide(n)` constrains n rows."""
        is_seq2seq = self.module.config.is_encoder_decoder
        is_shared = self._reach and not self._must_run_alone(prompts)
        if not prompts or (len(prompts) > 1 and not (is_shared or is_seq2seq)):
            return [answer for prompt in prompts for answer in self._generate([prompt], guide)]
        tokens, mask = self._padded(prompts, "right" if is_seq2seq else "left")
        inputs = {"attention_mask": mask, "logits_processor": guide and [guide(len(prompts))]}
        start = 0
        if is_shared:
            start, inputs["cache"] = self._prefilled(prompts)
        randoms = [np.random.default_rng([self._keywords.get("seed", 0), *p]) for p in prompts]
        decode = functools.partial(_decode, randoms, start)
        sequences = self.module.generate(tokens, custom_generate=decode, **inputs, **self._options)
        answers = []
        for answer in sequences.tolist():
            length = next((n for n, token in enumerate(answer) if token in self._ends), len(answer))
            text = self.tokenizer.decode(answer[:length], skip_special_tokens=True)
            answers.append((text, length == self._answer_tokens))
        return answers

    def _prefilled(self, prompts: list[Tokens]) -> tuple[int, Any]:
        """Return a number of first columns of the left-padded batch, and their cache.

        Rows are packed, so that no padding is computed. A tree knows of no sliding window, so if
        they are longer than that, the cache has only the shared start.
        """
        start, states = self._shared_start(prompts)
        width = max(map(len, prompts)) - 1
        cached = width if width <= self._reach else start
        paddings = (width + 1 - len(prompt) for prompt in prompts)
        rows = [prompt[start:-1] if cached > start else [] for prompt in prompts]
        batches = []
        for nodes, paths in self._trees(rows, [[]]):
            cache = self._cache_class(states)
            if nodes:
                self._run_tree(nodes, cache, [0])
            places = [[*[0] * next(paddings), *range(start), *np.add(p, start)] for p in paths]
            columns = self._tensor([row[:cached] for row in places])
            batches.append([(x.keys[0][:, columns], x.values[0][:, columns]) for x in cache.layers])
        layers = tree.map(lambda *parts: torch.cat([x.transpose(0, 1) for x in parts]), *batches)
        return cached, self._cache_class(layers)


class Generate(Decoding):
    """Gives the answer as `output`, and whether it ran out of tokens as `truncated`.

    Args:
        model: A language model, or an encoder-decoder such as T5.
        prompt: A text in which `{column}` stands for a row's value. Without it, a row is a text or
            a chat.
        system: The system message.
        max_new_tokens: The most tokens in an answer.
        temperature: With 0, the likeliest token is taken. Otherwise tokens are sampled.
        seed: A sampled answer depends on this and on its prompt.
        options: The library's ways to pick tokens and to stop, such as `top_p` or `stop_strings`.
    """

    def __init__(
        self,
        model: Any,
        prompt: str | None = None,
        *,
        system: str | None = None,
        max_new_tokens: int = 256,
        temperature: float = 0,
        seed: int = 0,
        **options: Any,
    ) -> None:
        if not temperature >= 0:
            raise ValueError(f"temperature must be 0 or more, not {temperature!r}.")
        arguments = {"prompt": prompt, "system": system, "max_new_tokens": max_new_tokens}
        sampling = {"temperature": temperature, "seed": check_integer("seed", seed, least=0)}
        super().__init__(model, arguments | sampling, options)
        if temperature:
            self._options |= {"do_sample": True, "temperature": float(temperature)}

    def _run(self, prompts: list[Tokens]) -> dict[str, Any]:
        answers = self._generate(prompts)
        truncated = np.array([is_cut for _, is_cut in answers], bool)
        self.counts[TRUNCATED] += int(truncated.sum())
        return {"output": [text for text, _ in answers], "truncated": truncated}


def _decode(
    randoms: list[np.random.Generator],
    cached: int,
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **inputs: Any,
) -> Tensor:
    """Return the answers, padded with the end token.

    The model sees only the rows that go on. Processors see all, since they may keep state by row.
    """
    active = torch.arange(len(input_ids), device=input_ids.device)
    width, is_seq2seq = input_ids.shape[1], model.config.is_encoder_decoder
    while len(active):
        new, is_first = input_ids.shape[1] - cached, input_ids.shape[1] == width
        step = model.prepare_inputs_for_generation(
            input_ids[active], next_sequence_length=new, is_first_iteration=is_first, **inputs
        )
        outputs = model(**step, return_dict=True)
        inputs = model._update_model_kwargs_for_generation(outputs, inputs, is_seq2seq)
        cached = input_ids.shape[1]
        scores = torch.zeros(len(input_ids), outputs.logits.shape[-1], device=input_ids.device)
        scores[active] = outputs.logits[:, -1].to(scores)
        scores = logits_processor(input_ids, scores)[active]
        tokens = torch.full_like(input_ids[:, 0], generation_config.eos_token_id[0])
        if generation_config.do_sample:
            sums = scores.softmax(1).cumsum(1)
            drawn = sums.new_tensor([1 - randoms[row].random() for row in active.tolist()])
            tokens[active] = (sums < drawn[:, None] * sums[:, -1:]).sum(1)
        else:
            tokens[active] = scores.argmax(1)
        input_ids = torch.cat([input_ids, tokens[:, None]], 1)
        going = (~stopping_criteria(input_ids, None)[active]).nonzero()[:, 0]
        if 0 < len(going) < len(active):
            inputs["cache"].reorder_cache(going)
            inputs = tree.map(lambda x, rows=going: x[rows] if torch.is_tensor(x) else x, inputs)
        active = active[going]
    return input_ids[:, width:]
