"""SmolLM2-135M on a table of short texts, against the text-generation pipeline and llama.cpp.

Everything runs in float32. llama.cpp joins in if `llama-server` is on the PATH.
"""

import argparse
import json
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import torch
import transformers
from embedding import paragraphs
from harness import OURS, fastest, race, report, same_arrays

import torchferry as ferry
from torchferry import tasks

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SLOTS, NEW_TOKENS = 8, 32
# On a CPU, small batches read prompts best, and large ones write long answers best.
CHOOSE_SIZES, GENERATE_SIZES = (4, 16), (12, 24)
TO_ANSWER = {"add_generation_prompt": True, "return_dict": False}
TEAMS = ["cards", "transfers", "cash", "account"]
EXAMPLES = [
    ("My new card has still not come, and I ordered it two weeks ago.", "cards", "A card is late."),
    ("The money that I sent to my sister has not arrived.", "transfers", "A transfer is missing."),
    ("The machine gave me twenty pounds less than I asked for.", "cash", "Too little cash came."),
    ("How do I change the address that you have for me?", "account", "They have moved house."),
    ("Why was my card refused at the shop this morning?", "cards", "A payment was refused."),
]
ROUTE = "Customers of a bank wrote these messages, and one team answers each of them. "
ROUTE += "Name the team for each message: cards, transfers, cash or account.\n\n"
ROUTE += "".join(f"Message: {text}\nTeam: {team}\n\n" for text, team, _ in EXAMPLES)
ROUTE += "Message: {text}\nTeam:"
SUM_UP = "Sum up the last message in one short sentence.\n\n"
SUM_UP += "".join(f"Message: {text}\nSummary: {summary}\n\n" for text, _, summary in EXAMPLES)
SUM_UP += "Message: {text}\nSummary:"
# The row comes first, and the system message is empty, so only the template's start is shared.
UNSHARED = "{text}\n\nSum this up in one short sentence."


def write_gguf(model, tokenizer, path):
    """Convert a Llama for llama.cpp, whose conda package has no converter."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    tokens = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [3 if token in tokenizer.added_tokens_encoder else 1 for token in tokens]
    )
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and not halves.
            halves = weight.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            weight = halves.transpose(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, [".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def llama_server(pipe):
    """Yield a function from tokens to an answer, or `None`. Slots keep the start of a prompt."""
    if shutil.which("llama-server") is None:
        yield None
        return
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(tokens, **options):
        body = json.dumps({"prompt": tokens, "temperature": 0, "cache_prompt": True} | options)
        with direct.open(f"http://127.0.0.1:{port}/completion", body.encode()) as reply:
            return json.load(reply)["content"]

    with tempfile.TemporaryDirectory() as folder:
        write_gguf(pipe.model, pipe.tokenizer, Path(folder, "model.gguf"))
        flags = f"-m model.gguf --host 127.0.0.1 --port {port} --offline --log-disable -cram 0"
        flags += f" -t {torch.get_num_threads()} -np {SLOTS} -c {512 * SLOTS} -ctk f32 -ctv f32"
        with subprocess.Popen(["llama-server", *flags.split()], cwd=folder) as server:
            try:
                while server.poll() is None:
                    with suppress(OSError):
                        complete([1], n_predict=1)
                        break
                    time.sleep(0.5)
                yield complete
            finally:
                server.terminate()


def peers(pipe, complete, chats, sizes, new_tokens, **constraint):
    tokens = pipe.tokenizer.apply_chat_template(chats, **TO_ANSWER)
    order = sorted(range(len(chats)), key=lambda row: -len(tokens[row]))

    def by_pipeline(size):
        options = {"max_new_tokens": new_tokens, "do_sample": False, "return_full_text": False}
        found = pipe([chats[row] for row in order], batch_size=size, **options)
        return [answer[0]["generated_text"] for _, answer in sorted(zip(order, found, strict=True))]

    def by_llama():
        with ThreadPoolExecutor(SLOTS) as pool:
            return list(pool.map(partial(complete, n_predict=new_tokens, **constraint), tokens))

    pipelines = {f"pipeline, sorted, batches of {n}": partial(by_pipeline, n) for n in sizes}
    return pipelines, {f"llama.cpp, {SLOTS} slots": by_llama} if complete else {}


def same_answers(ours, theirs):
    """A near tie may round the other way, and then the rest of that answer differs."""
    assert sum(a == b for a, b in zip(ours, theirs, strict=True)) >= 0.9 * len(ours)


def check_choices(pipe, chats, found):
    """The peers generate, so they may answer anything. A forward pass for each choice cannot."""
    tokenizer = pipe.tokenizer
    for chat, label, score in zip(chats, found["label"], found["score"], strict=False):
        prompt = tokenizer.apply_chat_template(chat, **TO_ANSWER)
        totals = []
        for team in TEAMS:
            answer = [*tokenizer.encode(team), tokenizer.eos_token_id]
            tokens = torch.tensor([prompt + answer[:-1]], device=pipe.device)
            logits = pipe.model(tokens).logits[0, -len(answer) :].float()
            totals.append(logits.log_softmax(1)[range(len(answer)), answer].sum())
        shares = torch.stack(totals).softmax(0).tolist()
        tolerance = 1e-3 if pipe.model.dtype == torch.float32 else 0.1
        same_arrays([score, score], [shares[TEAMS.index(label)], max(shares)], tolerance)


def chats_of(prompt, texts, system=None):
    before = [] if system is None else [{"role": "system", "content": system}]
    return [[*before, {"role": "user", "content": prompt.format(text=text)}] for text in texts]


def title(job, tokenizer, prompt, texts, system=None):
    row = sum(map(len, tokenizer(texts)["input_ids"])) / len(texts)
    empty = tokenizer.apply_chat_template(chats_of(prompt, [""], system)[0], **TO_ANSWER)
    return f"{job}: {len(texts)} rows of {row:.0f} tokens in a prompt of {len(empty)}"


def time_choose(pipe, complete, texts, rounds, sizes=CHOOSE_SIZES):
    ours = partial(ferry.predict, tasks.Choose(pipe, ROUTE, TEAMS), progress=False)
    chats = chats_of(ROUTE, texts)
    check_choices(pipe, chats[:2], ours(texts[:8]))
    grammar = "root ::= " + " | ".join(map(json.dumps, TEAMS))
    longest = max(map(len, pipe.tokenizer(TEAMS)["input_ids"]))
    pipelines, others = peers(pipe, complete, chats, sizes, longest, grammar=grammar)
    rivals = {OURS: partial(ours, texts)} | pipelines | others
    times = race(rivals, agree=lambda *_: None, rounds=rounds)
    report(title("Choose", pipe.tokenizer, ROUTE, texts), times, {fastest(times, *pipelines): 0.2})


def time_generate(pipe, complete, texts, rounds, prompt, system, target, sizes=GENERATE_SIZES):
    generate = tasks.Generate(pipe, prompt, system=system, max_new_tokens=NEW_TOKENS)
    chats = chats_of(prompt, texts, system)
    pipelines, others = peers(pipe, complete, chats, sizes, NEW_TOKENS)
    rivals = {OURS: lambda: ferry.predict(generate, texts, progress=False)["output"]}
    times = race(rivals | pipelines | others, agree=same_answers, rounds=rounds)
    heading = title("Generate", pipe.tokenizer, prompt, texts, system)
    report(heading, times, {fastest(times, *pipelines): target})


def load_pipeline(name, dtype, device):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    pipe = transformers.pipeline("text-generation", name, dtype=dtype, device=device)
    pipe.tokenizer.padding_side = "left"
    return pipe


def short_texts(count):
    return [" ".join(text.split()[: 10 + n % 22]) for n, text in enumerate(paragraphs(count))]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=48, help="Generate takes half of them")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    pipe, texts = load_pipeline(NAME, "float32", "cpu"), short_texts(args.rows)
    fewer = texts[: len(texts) // 2]
    with llama_server(pipe) as complete:
        time_choose(pipe, complete, texts, args.rounds)
        time_generate(pipe, complete, fewer, args.rounds, SUM_UP, None, 0.55)
        time_generate(pipe, complete, fewer, args.rounds, UNSHARED, "", 1.0)


if __name__ == "__main__":
    main()
