"""`Choose`: the likeliest of some answers, without generating any."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchferry._convert.devices import is_accelerator
from torchferry.tasks._language import LanguageTask, Tokens
from torchferry.tasks._pretrained import check_options

_CPU_ROWS, _ACCELERATOR_ROWS = 64, 256


class Choose(LanguageTask):
    """Gives the `label` that is likeliest as the whole answer, and its share among them, `score`.

    `choices` are the answers as the model would write them. The rest is as for `Generate`.
    """

    def __init__(
        self,
        model: Any,
        prompt: str | None,
        choices: Sequence[str],
        *,
        system: str | None = None,
        **options: Any,
    ) -> None:
        self._choices = [] if isinstance(choices, str) else list(choices)
        arguments = {"prompt": prompt, "choices": self._choices, "system": system}
        super().__init__(model, arguments, options)
        check_options(options, Choose, ["eos_token_id"])
        self._answers = [self._answer(choice) for choice in self._choices]
        is_unknown = any(self.tokenizer.unk_token_id in answer for answer in self._answers)
        if is_unknown or not 1 < len({*map(tuple, self._answers)}) == len(self._answers):
            raise ValueError(f"The model needs choices that it can tell apart: {choices!r:.200}.")
        self._answer_tokens = max(map(len, self._answers))

    def _answer(self, choice: str) -> Tokens:
        """Return the tokens of a choice, without the end token."""
        if self.module.config.is_encoder_decoder:
            tokens = self.tokenizer(text_target=choice)["input_ids"]
            return [token for token in tokens if token not in self._ends]
        if not self.tokenizer.chat_template and not (self._prompt or "")[-1:].isspace():
            choice = " " + choice  # It goes on from the prompt's last word.
        return list(self.tokenizer.encode(choice, add_special_tokens=False))

    def batch_size(self, length: int | None = None) -> int | None:
        # Packed rows hold no padding, and their shared start counts once.
        packed = _ACCELERATOR_ROWS if is_accelerator(self.device) else _CPU_ROWS
        return packed if (length or 0) <= self._reach else super().batch_size(length)

    def _run(self, prompts: list[Tokens]) -> dict[str, Any]:
        if not prompts or self._must_run_alone(prompts):
            scores = [self._plain([prompt]) for prompt in prompts] or [torch.empty(0)]
        elif max(map(len, prompts)) + self._answer_tokens <= self._reach:
            scores = list(self._packed(prompts))
        else:
            scores = [self._plain(prompts)]
        shares, best = torch.cat(scores).cpu().view(-1, len(self._answers)).softmax(1).max(1)
        return {"label": [self._choices[n] for n in best.tolist()], "score": shares.numpy()}

    def _packed(self, prompts: list[Tokens]) -> Iterator[Tensor]:
        """Score the choices as branches of a tree of tokens, whose trunk is the shared start."""
        start, states = self._shared_start(prompts)
        for nodes, paths in self._trees([prompt[start:] for prompt in prompts], self._answers):
            # The logits at a prompt's last token, and at each of an answer's, tell what follows.
            answers = self._answers * (len(paths) // len(self._answers))
            paths = [path[-len(answer) - 1 :] for path, answer in zip(paths, answers, strict=True)]
            kept = {node: n for n, node in enumerate({n for path in paths for n in path})}
            logits = self._run_tree(nodes, self._cache_class(states), list(kept))
            yield self._scores(logits, [[kept[n] for n in path] for path in paths], answers)

    def _plain(self, prompts: list[Tokens]) -> Tensor:
        """Run the batch once for each choice. Padding on the right changes no decoder's output."""
        model, name, inputs, scores = self.module, "input_ids", {}, []
        if model.config.is_encoder_decoder:
            tokens, mask = self._padded(prompts)
            encoded = model.get_encoder()(tokens, attention_mask=mask)
            name, inputs = "decoder_input_ids", {"encoder_outputs": encoded, "attention_mask": mask}
            prompts = [[model.generation_config.decoder_start_token_id]] * len(prompts)
        for answer in self._answers:
            tokens, _ = self._padded([prompt + answer for prompt in prompts])
            logits = model(**inputs, **{name: tokens}, use_cache=False).logits
            kept = [logits[row, len(p) - 1 : len(p) + len(answer)] for row, p in enumerate(prompts)]
            paths = np.arange(len(prompts) * (len(answer) + 1)).reshape(len(prompts), -1).tolist()
            scores.append(self._scores(torch.cat(kept), paths, [answer] * len(prompts)))
        return torch.stack(scores, 1).flatten()

    def _scores(self, logits: Tensor, paths: list[list[int]], answers: list[Tokens]) -> Tensor:
        """Return the log-probability of each answer and its end. A path has their logits."""
        log_p = logits.float().log_softmax(1)
        ended = log_p[:, self._ends][self._tensor([path[-1] for path in paths])].logsumexp(1)
        places, mask = self._padded([path[:-1] for path in paths])
        return ended + log_p[places * mask, self._padded(answers)[0]].where(mask.bool(), 0).sum(1)
