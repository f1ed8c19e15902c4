"""A language model's answers to one prompt, by the plainest use of transformers."""

import torch


def _tokens(owner, prompt):
    if owner.tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        return owner.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    return owner.tokenizer(prompt)["input_ids"]


def greedy_answer(owner, prompt, *, allowed=None, as_tokens=False, **options):
    """The text, and whether it was cut short. It must be one of the token lists in `allowed`."""
    model, tokens = owner.model, torch.tensor([_tokens(owner, prompt)])
    start = 1 if model.config.is_encoder_decoder else tokens.shape[1]

    def next_tokens(_, so_far):
        done = so_far[start:].tolist()
        return [answer[len(done)] for answer in allowed if answer[: len(done)] == done]

    options |= {"attention_mask": torch.ones_like(tokens), "do_sample": False}
    sequence = model.generate(tokens, prefix_allowed_tokens_fn=allowed and next_tokens, **options)
    answer = sequence[0, start:].tolist()
    if as_tokens:
        return answer
    is_cut = answer[-1] not in options.get("eos_token_id", [model.generation_config.eos_token_id])
    return owner.tokenizer.decode(
        answer if is_cut else answer[:-1], skip_special_tokens=True
    ), is_cut


@torch.no_grad()
def choice_shares(owner, prompt, choices):
    """The softmax over the log-probabilities of the choices, each with the end token."""
    model, tokens, totals = owner.model, _tokens(owner, prompt), []
    for choice in choices:
        answer = owner.tokenizer.encode(choice, add_special_tokens=False)
        answer.append(model.generation_config.eos_token_id)
        if model.config.is_encoder_decoder:
            logits = model(torch.tensor([tokens]), labels=torch.tensor([answer])).logits[0]
        else:
            logits = model(torch.tensor([tokens + answer[:-1]])).logits[0, len(tokens) - 1 :]
        totals.append(logits.double().log_softmax(1)[range(len(answer)), answer].sum())
    return torch.stack(totals).softmax(0).numpy()
