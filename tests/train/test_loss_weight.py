"""An update, and a mean, are the same however the rows are split into batches."""

import copy
import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, nll_loss

import torchferry as ferry

CLASSES = torch.tensor([1.0, 3.0, 0.5])


def summed_over_used(output, target):
    return cross_entropy(output, target, reduction="sum") / (target != -100).sum()


LOSSES = {
    "function": (cross_entropy, {}),
    "class weights": (nn.CrossEntropyLoss(CLASSES), {}),
    "partial": (functools.partial(nll_loss, weight=CLASSES), {}),
    "own": (summed_over_used, {"loss_weight": lambda batch: (batch[1] != -100).sum()}),
}


def one_step(model, data, loss, **options):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    state = ferry.fit(model, data, loss=loss, optimizer=optimizer, steps=1, **options)
    return model.state_dict(), state.output["loss"]


def by_hand(model, compute):
    model = copy.deepcopy(model).train()
    loss = compute(model)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    return model.state_dict(), loss.item()


@pytest.mark.parametrize("name", LOSSES)
@settings(max_examples=25)
@given(seed=st.integers(0, 999), size=st.integers(1, 7), length=st.integers(0, 4))
def test_ignored_labels_and_class_weights(name, seed, size, length):
    torch.manual_seed(seed)
    (loss, options), tokens = LOSSES[name], [length] if length else []
    model = nn.Conv1d(4, 3, 1) if length else nn.Linear(4, 3)
    x, y = torch.randn(7, 4, *tokens), torch.randint(3, (7, *tokens))
    y[1:][torch.rand(6, *tokens) < 0.6] = -100
    wanted = by_hand(model, lambda model: loss(model(x), y))
    found = one_step(model, (x, y), loss, batch_size=size, accumulate=7, **options)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)
    scores = ferry.evaluate(model, (x, y), loss=loss, batch_size=size, **options)
    assert scores["loss"] == pytest.approx(wanted[1], rel=1e-4, abs=1e-5)


def test_another_ignored_index():
    model, x, y = nn.Linear(4, 3), torch.randn(6, 4), torch.tensor([0, 0, 1, 0, 2, 2])
    loss = nn.CrossEntropyLoss(ignore_index=0)
    found = one_step(model, (x, y), loss, batch_size=2, accumulate=3, shuffle=False)
    torch.testing.assert_close(found, by_hand(model, lambda m: loss(m(x), y)), rtol=1e-5, atol=1e-6)


def transformer(task):
    import transformers as hf

    if task in ("causal", "adapter", "prompt"):
        sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
        drops = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=9, **sizes, **drops))
        if task == "causal":
            return model
        import peft

        if task == "prompt":
            prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
            return peft.get_peft_model(model, prompt)
        adapter = {"target_modules": ["c_attn"], "fan_in_fan_out": True, "task_type": "CAUSAL_LM"}
        return peft.get_peft_model(model, peft.LoraConfig(r=2, **adapter))
    if task == "sequence to sequence":
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        config = hf.T5Config(vocab_size=9, dropout_rate=0, decoder_start_token_id=0, **sizes)
        return hf.T5ForConditionalGeneration(config)
    if task == "decoder of BART":
        sizes = {"d_model": 8, "decoder_layers": 1, "decoder_attention_heads": 2}
        return hf.BartForCausalLM(hf.BartConfig(vocab_size=9, dropout=0, **sizes))
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "num_labels": 9}
    drops = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return hf.BertForTokenClassification(hf.BertConfig(vocab_size=9, **sizes, **drops))


@pytest.mark.parametrize(
    "task", ["causal", "adapter", "prompt", "sequence to sequence", "decoder of BART", "tokens"]
)
def test_a_transformers_own_loss(task):
    model, ids = transformer(task), torch.randint(2, 9, (6, 7))
    labels = ids.masked_fill(torch.arange(7) >= torch.tensor([7, 1, 2, 0, 5, 3])[:, None], -100)
    batch = {"input_ids": ids, "labels": labels}
    wanted = by_hand(model, lambda model: model(**batch).loss)
    for size in (1, 2, 4):
        found = one_step(model, batch, "model", batch_size=size, accumulate=6)
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)
        scores = ferry.evaluate(model, batch, loss="model", batch_size=size)
        assert scores["loss"] == pytest.approx(wanted[1], rel=1e-5)


def test_a_step_with_no_label_changes_nothing_and_counts_for_nothing():
    model, x, y = nn.Linear(4, 3), torch.randn(4, 4), torch.tensor([-100, -100, 1, 2])
    wanted, loss = by_hand(model, lambda model: cross_entropy(model(x), y))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    average = ferry.callbacks.Average()
    options = {"batch_size": 2, "shuffle": False, "epochs": 1, "callbacks": [average]}
    state = ferry.fit(model, (x, y), loss=cross_entropy, optimizer=optimizer, **options)
    torch.testing.assert_close(model.state_dict(), wanted)
    assert state.metrics == pytest.approx({"loss": loss, "avg_loss": loss})
    scores = ferry.evaluate(model, (x[:2], y[:2]), loss=cross_entropy)
    assert scores == pytest.approx({"loss": torch.nan}, nan_ok=True)


@pytest.mark.parametrize("weight", [-1, float("nan"), None, torch.ones(2)])
def test_a_weight_must_be_a_number_of_zero_or_more(weight):
    x = torch.ones(2, 1)
    with pytest.raises(ValueError, match="loss_weight gave"):
        ferry.evaluate(nn.Identity(), (x, x), loss=nn.MSELoss(), loss_weight=lambda batch: weight)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("loss", [lambda y, t: (y.exp() - t).mean(), lambda y, t: mse_loss(y, t)])
def test_a_column_that_is_broadcast_against_a_vector_is_refused(loss, size):
    x = torch.arange(4.0)
    with pytest.raises(ValueError, match="loss broadcasts"):
        ferry.evaluate(torch.abs, (x[:, None], x), loss=loss, batch_size=size)
    with pytest.raises(ValueError, match=r"metrics\['own'\] broadcasts"):
        ferry.evaluate(torch.abs, (x, x[:, None]), metrics={"own": loss}, batch_size=size)


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, t: (y.squeeze(1) - t).mean(),
        lambda y, t: (y - t[:, None]).mean(),
        lambda y, t: ((y - y.T) * (t[:, None] - t)).mean() * 0,
    ],
)
def test_a_loss_that_minds_the_shapes_runs(loss):
    x = torch.arange(4.0)
    assert ferry.evaluate(torch.abs, ferry.Batches((x[:, None], x)), loss=loss) == {"loss": 0}


def test_class_weights_that_a_callback_sets_are_followed():
    model, x, y = nn.Linear(4, 3), torch.randn(6, 4), torch.tensor([0, 0, 1, 0, 2, 2])

    class Plain(nn.CrossEntropyLoss):
        def on_run_start(self, state):
            self.weight = CLASSES

    loss = Plain()
    found = one_step(model, (x, y), loss, batch_size=2, accumulate=3, callbacks=[loss])
    torch.testing.assert_close(found, by_hand(model, lambda m: loss(m(x), y)), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("target", [torch.eye(2).to_sparse(), torch.tensor([[-100, -3], [1, 2]])])
def test_other_targets_weigh_their_rows(target):
    scores = ferry.evaluate(torch.abs, (torch.ones(2), target), loss=lambda y, t: y.mean())
    assert scores == {"loss": 1}


@pytest.mark.parametrize("size", [2, 3])
def test_joined_targets_are_not_taken_for_rows(size):
    samples = [(torch.tensor(float(n)), torch.ones(4 + 9 * n)) for n in range(5)]

    def join(samples):
        inputs, targets = zip(*samples, strict=True)
        return torch.stack(inputs), torch.cat(targets)

    loader = torch.utils.data.DataLoader(samples, size, collate_fn=join)
    assert ferry.evaluate(torch.abs, loader, loss=lambda y, t: y.mean()) == {"loss": 2}
