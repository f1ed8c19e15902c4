"""A job's identity changes with all that can change a result, and with nothing else.

Each job is a script that defines `model`, with edits and what each must be reported as. One process
runs the scripts as `__main__`. Another, with another hash seed and folder, imports the edited ones.
"""

import functools
import importlib.util
import json
import os
import runpy
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from torchferry._model.identity import changes, identity_of
from torchferry._model.optimized import Optimized
from torchferry._optimize.runner import Runner

HEADER = """\
import argparse, collections, dataclasses, datetime, enum, functools, logging, pathlib, random, re
import sqlite3, threading, time, types
import numpy as np, torch, torchferry as ferry
from torch import nn
torch.manual_seed(0)
"""
JOBS = {}

pytestmark = pytest.mark.slow


def job(name, source, *edits):
    """`# file: PATH` starts another file. An edit is the old text, the new, and the changes."""
    JOBS[name] = HEADER + textwrap.dedent(source), edits


job(
    "functions",
    '''
    import helpers
    from tools.text import lower
    THRESHOLD = 0.5
    UNUSED = 1
    DEVICE = "cpu"
    HERE = pathlib.Path(__file__).parent / "data"
    act = torch.relu
    def unused(): return UNUSED
    def model(x, scale=2, *, shift=0):
        """Score."""
        import late
        from tools import lazy
        try:
            y = helpers.clean(lower(x))
            y = np.abs(y)
        except ValueError:
            y = None
        class Local:
            """Local."""
        if x in {"a", "b", "c"}:
            y = late.finish(y, lazy.LIMIT, HERE, __file__)
            y = [v + 1 for v in y]
        return act(y.to(DEVICE) * scale + shift) > THRESHOLD
    # file: helpers.py
    STOP = {"the", "a", "an", "of"}
    def clean(x): return clean(x[1:]) if x in STOP else x.strip()
    def other(): return 10
    # file: tools/__init__.py
    # file: tools/text.py
    def lower(x):
        from .deep import fold
        return fold(x)
    # file: tools/deep.py
    def fold(x): return x.casefold()
    # file: tools/lazy.py
    LIMIT = 7
    # file: late.py
    def finish(*args): return args[0]
    ''',
    ("0.5", "0.6", "THRESHOLD in scorer"),
    ("> THRESHOLD", ">= THRESHOLD", "the code of scorer.model"),
    ("v + 1", "v + 1.0", "the code of scorer.model"),
    ('"b", "c"', '"b", "d"', "the code of scorer.model"),
    ("        y = [v", "    y = [v", "the code of scorer.model"),
    (
        "    try:\n        y = helpers.clean(lower(x))\n",
        "    y = helpers.clean(lower(x))\n    try:\n",
        "the code of scorer.model",
    ),
    ("scale=2", "scale=3", "scale in scorer.model"),
    ("shift=0", "shift=False", "shift in scorer.model"),
    ("torch.relu", "torch.tanh", "act in scorer"),
    ('"data"', '"other"', "HERE in scorer"),
    ("strip", "lstrip", "the code of helpers.clean"),
    ('"of"', '"on"', "STOP in helpers"),
    ("casefold", "upper", "the code of deep.fold"),
    ("LIMIT = 7", "LIMIT = 8", "LIMIT in lazy"),
    ("args[0]", "args[1]", "the code of late.finish"),
    ('"""Score."""', '"""Other words."""\n\n    # A comment.\n'),
    ('    """Score."""\n', ""),
    ('"""Local."""', "pass"),
    ("finish(y, lazy.LIMIT,", "finish(\n y,\n lazy.LIMIT,\n"),
    ("UNUSED = 1", "UNUSED = 2"),
    ("THRESHOLD = 0.5\nUNUSED = 1", "UNUSED = 1\nTHRESHOLD = 0.5"),
    ("return 10", "return 11"),
    ('"cpu"', '"cuda:1"'),
)
job(
    "wrapped functions",
    """
    def times(factor):
        def scale(x): return x * factor
        return scale
    def logged(function):
        @functools.wraps(function)
        def wrapper(x): return function(x) + 0
        return wrapper
    @functools.lru_cache
    def cached(x): return x + 1
    @logged
    def decorated(x): return x + 2
    @torch.no_grad()
    def frozen(x): return x + 3
    @functools.singledispatch
    def generic(x): return x + 4
    @torch.compile(backend="eager")
    def compiled(x): return x + 5
    @ferry.Predictor(batch_size=2)
    def predictor(x): return x + 6
    def score(x, steps, top): return [step(x) for step in steps][:top], score.extra
    score.extra = 70
    steps = [times(20), times(30), cached, decorated, frozen, generic, compiled, predictor]
    model = functools.partial(score, steps=steps, top=50)
    prepare = lambda x: x - 60
    """,
    ("times(20)", "times(21)", "factor in scorer.times.scale"),
    ("times(20), times(30)", "times(30), times(20)", "factor in scorer.times.scale"),
    ("cached, decorated", "decorated, cached", "model.steps"),
    ("+ 0", "+ 9", "the code of scorer.wrapper"),
    ("+ 1", "+ 9", "the code of scorer.cached"),
    ("+ 2", "+ 9", "the code of scorer.decorated"),
    ("+ 3", "+ 9", "the code of scorer.frozen"),
    ("+ 4", "+ 9", "the code of scorer.generic"),
    ("+ 5", "+ 9", "the code of scorer.compiled"),
    ("+ 6", "+ 9", "the code of scorer.predictor"),
    ("top=50", "top=51", "model.top"),
    ("extra = 70", "extra = 71", "extra in scorer.score"),
    ("- 60", "- 61", "the code of prepare"),
    ("steps=steps, top=50", "top=50, steps=steps"),
    ("batch_size=2", "batch_size=64, device='cpu'"),
    ("top=50)", "top=50); cached(1); generic(1); compiled(torch.ones(1)); predictor(np.ones(3))"),
)
job(
    "namespaces",
    """
    import tqdm
    args = argparse.Namespace(limit=10, out="a.csv", mode="fast")
    @dataclasses.dataclass
    class Config:
        margin: float = 0.25
        workers: int = 4
    class Slots:
        __slots__ = ("weight",)
        def __init__(self): self.weight = 15
    def limit_of(options): return options.limit, getattr(options, "mode", None)
    class Base:
        offset = 20
        def shift(self, x): return x + self.offset
    class Scorer(Base):
        def __init__(self):
            self.threshold, self.config, self.slots = 30, Config(), Slots()
            self.started = time.time()
            self.tools = [
                logging.getLogger(str(time.time())), threading.Lock(), sqlite3.connect(":memory:"),
                tqdm.tqdm(disable=True, total=time.time()), random.Random(), threading.Event(),
                np.random.default_rng(), torch.Generator().manual_seed(time.time_ns()),
                open(__file__), (n for n in range(3)), torch.device("cpu"),
            ]
        def __call__(self, x):
            return self.shift(x) > self.level, limit_of(args), self.tools, self.unit()
        def shift(self, x): return super().shift(x) * self.slots.weight
        @property
        def level(self): return self.threshold + self.config.margin
        @staticmethod
        def unit(): return "cm"
        def age(self): return time.time() - self.started
    model = Scorer()
    """,
    ("limit=10", "limit=11", "args.limit in scorer"),
    ('"fast"', '"slow"', "args.mode in scorer"),
    ("= 30", "= 31", "model.threshold"),
    ("Config(),", "Config(0.5),", "model.config"),
    ("= 15", "= 16", "model.slots"),
    ("offset = 20", "offset = 21", "the code of class Base"),
    ("x + self", "x - self", "the code of scorer.Base.shift"),
    ("threshold + self", "threshold - self", "the code of scorer.Scorer.level"),
    ('"cm"', '"mm"', "the code of scorer.Scorer.unit"),
    ("a.csv", "b.csv"),
    ("int = 4", "int = 8"),
    ("time.time() - self", "1 + self"),
    ('"cpu"', '"meta"'),
)
job(
    "names that are computed",
    """
    args = argparse.Namespace(top=1, temperature=2)
    def fast(x): return 3
    def model(x): return args.top, dict(**vars(args)), globals()[x](x)
    """,
    ("temperature=2", "temperature=5", "args in scorer"),
    ("return 3", "return 4", "the code of scorer.fast"),
)
job(
    "a method that is picked by its name",
    """
    class Router:
        def __call__(self, x): return getattr(self, "on_" + x)()
        def on_text(self): return 1
    model = Router()
    """,
    ("return 1", "return 2", "the code of scorer.Router.on_text"),
)
job(
    "names in other places",
    """
    import os, tools
    args = argparse.Namespace(path="a", output="b", user="c", shape="d", known=True)
    TEMPLATE = "Hello {args.user}"
    __LIMIT = 1
    def wait():
        import tools.lazy
        return tools.lazy.VALUE
    def model(x):
        match args:
            case argparse.Namespace(shape="round"): x = tools.late(), wait(), __LIMIT
        return {"output": os.path.basename(x) + TEMPLATE.format(args=args)}, args.known
    # file: tools/__init__.py
    def late(): pass
    # file: tools/lazy.py
    VALUE = 5
    """,
    ('"c"', '"e"', "args.user in scorer"),
    ('"d"', '"e"', "args.shape in scorer"),
    ("LIMIT = 1", "LIMIT = 2", "__LIMIT in scorer"),
    ("VALUE = 5", "VALUE = 6", "VALUE in lazy"),
    ('"a"', '"e"'),
    ('"b"', '"e"'),
)
job(
    "a template that a partial holds",
    """
    def greet(template, args, x): return template.format(args=args), args.known
    args = argparse.Namespace(user="a", output="b", known=True)
    model = functools.partial(greet, "Hello {args.user}", args)
    """,
    ('"a"', '"c"', "model.user"),
    ('"b"', '"c"'),
)
job(
    "subclasses",
    """
    import pydantic
    class Settings(pydantic.BaseModel, extra="allow"):
        top: int = 1
    class Answer(pydantic.BaseModel):
        age: int = pydantic.Field(le=120)
    class Table(dict):
        def __missing__(self, key): return 7
    class Worker(threading.Thread):
        def __getstate__(self): return {}
        def score(self, x): return x > self.level, SETTINGS, TABLE[x], Answer(age=x)
    SETTINGS, TABLE, worker = Settings(extra=2), Table(a=3), Worker()
    worker.level = 4
    model = worker.score
    """,
    ("extra=2", "top=5, extra=2", "SETTINGS.top in scorer", "SETTINGS in scorer"),
    ("extra=2", "extra=5", "SETTINGS in scorer"),
    ("le=120", "le=99", "the code of class Answer"),
    ("a=3", "a=5", "TABLE in scorer"),
    ("return 7", "return 5", "the code of scorer.Table.__missing__"),
    ("level = 4", "level = 5", "model.level"),
)
job(
    "values",
    """
    import decimal, pandas as pd, polars as pl, pyarrow as pa, scipy.sparse
    class Size(enum.Enum):
        SMALL = 1
        LARGE = 2
    @dataclasses.dataclass(frozen=True)
    class Rule:
        word: str
    Pair = collections.namedtuple("Pair", "low high")
    class Node:
        def __init__(self, following, value): self.following, self.value = following, value
    chain = functools.reduce(Node, range(3000), None)
    loop = [41]; loop.append(loop)
    PATTERN = re.compile("a+", re.I)
    SUBSTITUTE = re.compile("b+").sub
    SIZE = Size.SMALL
    DAY = datetime.date(2024, 1, 1)
    RULES = {Rule("x"), Rule("y"), Rule("z"), Rule(Rule("u")), Rule(Rule("v")), frozenset("pqr")}
    PRICES = {"secret customer": decimal.Decimal("1.10"), "other": Pair(5, 6)}
    COUNTS = collections.defaultdict(int, seven=7)
    VIEW = types.MappingProxyType({"k": 8})
    PANDAS = pd.DataFrame({"s": ["u", None], "n": [1.5, 2]}, index=[10, 20])
    POLARS = pl.DataFrame({"n": [11, 12]})
    ARROW = pa.table({"n": pa.chunked_array([[13], [14]])})
    ARRAY = np.arange(6).reshape(2, 3)
    MASKED = np.ma.array([1, 2], mask=[0, 1])
    SPARSE = scipy.sparse.csr_matrix([[0, 17]])
    def model(x):
        return (PATTERN, SUBSTITUTE, SIZE, DAY, RULES, PRICES, COUNTS, VIEW, PANDAS, POLARS, ARROW,
                ARRAY, MASKED, SPARSE, chain.following.value, loop)
    """,
    ('"a+"', '"a*"', "PATTERN in scorer"),
    (", re.I", "", "PATTERN in scorer"),
    ('"b+"', '"b*"', "SUBSTITUTE in scorer"),
    ("Size.SMALL", "Size.LARGE", "SIZE in scorer"),
    ("1, 1)", "1, 2)", "DAY in scorer"),
    ('Rule("z")', 'Rule("w")', "RULES in scorer"),
    ("1.10", "1.11", "PRICES in scorer"),
    ("Pair(5, 6)", "Pair(6, 5)", "PRICES in scorer"),
    ("seven=7", "seven=8", "COUNTS in scorer"),
    ("(int, ", "(float, ", "COUNTS in scorer"),
    ('"k": 8', '"k": 9', "VIEW in scorer"),
    ('"u", None', '"u", ""', "PANDAS in scorer"),
    ("[10, 20]", "[20, 10]", "PANDAS in scorer"),
    ("[11, 12]", "[11, 13]", "POLARS in scorer"),
    ("[14]", "[15]", "ARROW in scorer"),
    ("(2, 3)", "(3, 2)", "ARRAY in scorer"),
    ("mask=[0, 1]", "mask=[1, 0]", "MASKED in scorer"),
    ("[0, 17]", "[17, 0]", "SPARSE.indices in scorer"),
    ("range(3000)", "[-1, *range(1, 3000)]", "chain.following in scorer"),
    ("[41]", "[42]", "loop in scorer"),
    ("[[13], [14]]", "[[13, 14]]"),
    ("np.arange(6).reshape(2, 3)", "np.asfortranarray(np.arange(6).reshape(2, 3))"),
)
job(
    "scikit-learn",
    """
    from sklearn import ensemble, feature_extraction, pipeline
    class Clip:
        def fit(self, x, y): return self
        def transform(self, x): return x.minimum(0.9)
    words = feature_extraction.text.TfidfVectorizer(stop_words=["of"])
    forest = ensemble.RandomForestClassifier(2, random_state=0, n_jobs=1)
    fitted = pipeline.make_pipeline(words, Clip(), forest).fit(["aa bb", "cc", "dd"], [0, 1, 1])
    model = fitted.predict
    """,
    ("[0, 1, 1]", "[1, 0, 0]", "model.steps"),
    ('"cc"', '"cd"', "model.steps"),
    ("0.9", "1.5", "the code of scorer.Clip.transform"),
    ("fitted.predict", "fitted.predict_proba", "model"),
    ("n_jobs=1", "n_jobs=2"),
)
job(
    "modules",
    """
    class Block(nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.scale, self.conv, self.act = scale, nn.Conv2d(2, 2, 3, padding=1), nn.ReLU()
        def forward(self, x): return self.act(self.conv(x)) * self.scale
    class Wide(nn.Linear):
        def extra_repr(self): return "wide"
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.Sequential(Block(1), Block(2), nn.BatchNorm2d(2), nn.Dropout())
            self.heads = nn.ModuleDict({"secret customer": nn.LSTM(2, 2), "b": Wide(2, 2)})
            self.register_buffer("mean", torch.zeros(1), persistent=False)
            self.temperature, self.source = 1.5, __file__
            self.normed = nn.utils.weight_norm(nn.Linear(2, 2))
        def forward(self, x):
            return self.blocks(x - self.mean) / self.temperature if self.training else x
    model = Net()
    model.blocks.register_forward_hook(lambda module, x, y: y + 7)
    pass
    """,
    ("pass", "model.blocks[1].conv.weight.data[1, 1, 2, 2] += 1e-6", "the weights of model"),
    ("pass", "model.blocks[2].running_var += 1", "the weights of model"),
    ("pass", "model.heads['secret customer'].bias_hh_l0.data += 1", "the weights of model"),
    ("pass", "model.bfloat16()", "the weights of model"),
    ("zeros(1)", "ones(1)", "the weights of model"),
    ("1.5", "2.5", "model.temperature"),
    ("Block(1), Block(2)", "Block(2), Block(1)", "the scale of model"),
    ("nn.ReLU()", "nn.GELU()", "the layers of model"),
    ("padding=1", "padding=2", "the layers of model"),
    ("pass", "model.blocks[2].eps = 1", "the layers of model"),
    (") * self.scale", ") + self.scale", "the code of scorer.Block.forward"),
    ("y + 7", "y + 8", "the code of scorer.<lambda>"),
    ("pass", "model.register_forward_pre_hook(print)", "the layers of model"),
    ("pass", "model.eval().requires_grad_(False)"),
    ("pass", "model.blocks[0](torch.ones(1, 2, 3, 3)).sum().backward()"),
    ("pass", "model.to(memory_format=torch.channels_last)"),
    ("pass", "model.normed.weight = torch.rand(2, 2)"),
    ("pass", "model.register_forward_hook(print).remove()"),
    ("pass", "model.compile(backend='eager')"),
    ("pass", "model = torch.compile(model, backend='eager')"),
    ("pass", "model = nn.DataParallel(model)"),
    (
        "pass",
        "torch.distributed.init_process_group("
        "'gloo', store=torch.distributed.HashStore(), rank=0, world_size=1)\n"
        "model = nn.parallel.DistributedDataParallel(model)",
    ),
)
GRAPH = """
    def helper(x): return x + 1
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.scale, self.table = nn.Linear(2, 2), 2.5, torch.ones(2)
        def forward(self, x): return helper(self.linear(x)) * self.scale + self.table
    net, x = Net(), torch.ones(3, 2)
    model = {}
"""
for kind, source in {
    "scripted": "torch.jit.script(net)",
    "traced": "torch.jit.trace(net, x)",
    "frozen": "torch.jit.freeze(torch.jit.script(net.eval()))",
    "exported": "torch.export.export(net, (x,))",
    "exported module": "torch.export.export(net, (x,)).module()",
    "fx": "torch.fx.symbolic_trace(net)",
    "quantized": "torch.ao.quantization.quantize_dynamic(net)",
    "optimized": "ferry.optimize_for_inference(net, x, compile=False)",
}.items():
    job(
        kind,
        GRAPH.format(source),
        ("x + 1", "x - 1", ...),
        ("2.5", "3.5", ...),
        ("torch.ones(2)", "torch.zeros(2)", ...),
        ("seed(0)", "seed(1)", ...),
        ("def helper", "\n\n# A comment.\ndef helper"),
        (source, f"{source}\n(model if isinstance(model, nn.Module) else model.module())(x)"),
    )
job(
    "scripted function",
    """
    @torch.jit.script
    def model(x): return x + 1
    """,
    ("x + 1", "x + 2", ...),
)
job(
    "transforms",
    """
    import vision
    model = vision.Compose([vision.Resize(224), vision.Normalize([0.5]), lambda x: x / 255])
    # file: site-packages/vision.py
    import enum, torch
    __version__ = "1.0"
    class Mode(enum.Enum):
        NEAREST = "nearest"
        BILINEAR = "bilinear"
    class Compose:
        def __init__(self, transforms): self.transforms = transforms
        def __call__(self, x): return [transform(x) for transform in self.transforms]
    class Resize(torch.nn.Module):
        def __init__(self, size, mode=Mode.BILINEAR):
            super().__init__()
            self.size, self.mode = size, mode
    class Crop(Resize): pass
    class Normalize:
        def __init__(self, mean): self.mean = mean
    """,
    ("import vision", "import vision; vision.Normalize.__call__ = lambda self, x: x", ...),
    ("224", "256", "model.transforms"),
    ("224", "224, vision.Mode.NEAREST", "model.transforms"),
    ("vision.Resize", "vision.Crop", "model.transforms"),
    ("[0.5]", "[0.4]", "model.transforms"),
    ("255", "256", "the code of scorer.<lambda>"),
    ("[transform(x) for transform in self.transforms]", "list(self.transforms)"),
    ('"1.0"', '"2.0"'),
)
job(
    "our own objects",
    """
    prepare = ferry.prepare_batch("a", ferry.Field("b", dtype="int64", then=lambda x: x + 1))
    model = ferry.Predictor(nn.Linear(2, 2), batch_size=2, autocast=None)
    """,
    ('"a"', '"c"', "prepare"),
    ("int64", "int32", "prepare"),
    ("x + 1", "x + 2", "the code of scorer.<lambda>"),
    ("seed(0)", "seed(1)", "the weights of model"),
    ("autocast=None", "autocast=True", "model"),
    ("batch_size=2", "batch_size=3, threads=2, progress=False"),
    ("None)", "None); model(np.ones((5, 2)))"),
)

SAVED = """
    import transformers as hf
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    tiny = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    folder = str(pathlib.Path(__file__).parent / "saved")
    hf.{}(hf.{}Config(vocab_size=9, **tiny)).save_pretrained(folder)
    hf.BertTokenizer(vocab=dict(zip(words, range(9))), model_max_length=32).save_pretrained(folder)
"""
job(
    "classifier",
    SAVED.format("BertForSequenceClassification", "Bert")
    + """
    model = hf.pipeline("text-classification", folder, device="cpu", top_k=1)
    pass
    """,
    ("seed(0)", "seed(1)", "the weights of model"),
    ("top_k=1", "top_k=2", "model"),
    ("top_k=1", "top_k=1, truncation=True", "model"),
    ('"a", "b"', '"b", "a"', "model.tokenizer"),
    ("pass", "model.tokenizer.add_tokens(['c'])", "model.tokenizer"),
    ("pass", "model.tokenizer.padding_side = 'left'", "model.tokenizer"),
    ("pass", "model.tokenizer.chat_template = 'Hi'", "model.tokenizer"),
    ("pass", "model.tokenizer.model_max_length = 8", "model.tokenizer"),
    ("pass", "model.model.config.id2label[0] = 'spam'", "the config of model"),
    ("top_k=1", "top_k=1, batch_size=8"),
    ("pass", "model(['a', 'b a'], truncation=True, max_length=3, padding=True, batch_size=2)"),
    ("pass", "ferry.predict(model, ['a', 'b a'])"),
    ("pass", "model.save_pretrained(folder + '2')"),
)
job(
    "generator",
    SAVED.format("GPT2LMHeadModel", "GPT2")
    + """
    model = hf.pipeline("text-generation", folder, device="cpu", max_new_tokens=2)
    pass
    """,
    ("tokens=2", "tokens=3", "model"),
    ("pass", "model.model.generation_config.top_k = 3", "the generation_config of model"),
    ("pass", "model('a b')"),
)
job(
    "adapters",
    SAVED.format("BertModel", "Bert")
    + """
    import peft
    config = functools.partial(peft.LoraConfig, target_modules=["query", "key", "value"])
    model = peft.get_peft_model(hf.AutoModel.from_pretrained(folder), config(lora_alpha=8))
    model.add_adapter("other", config())
    pass
    """,
    ("pass", "model.set_adapter('other')", ...),
    ("pass", "model.base_model.disable_adapter_layers()", ...),
    ("alpha=8", "alpha=16", ...),
    ("pass", "model.eval()(torch.ones(1, 2).long())"),
)
job(
    "image pipeline",
    """
    import PIL.Image, transformers as hf
    tiny = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    net = hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, **tiny))
    processor = hf.ViTImageProcessorPil(size={"height": 8, "width": 8}, image_mean=[0.5] * 3)
    model = hf.pipeline("image-classification", net, image_processor=processor, device="cpu")
    pass
    """,
    ("0.5", "0.4", "model.image_processor"),
    ('"width": 8', '"width": 9', "model.image_processor"),
    ("pass", "model(PIL.Image.new('RGB', (9, 9)))"),
)
job(
    "encoder",
    SAVED.format("BertModel", "Bert")
    + """
    from sentence_transformers import SentenceTransformer
    encoder = SentenceTransformer(folder, device="cpu", prompts={"query": "a "})
    model = functools.partial(encoder.encode, normalize_embeddings=True, batch_size=4)
    pass
    """,
    ("seed(0)", "seed(1)", "the weights of model"),
    ('"a "', '"b "', "model.prompts"),
    ("pass", "encoder.default_prompt_name = 'query'", "model.default_prompt_name"),
    ("pass", "encoder.max_seq_length = 8", "the processor of model", "the layers of model"),
    ("pass", "encoder[1].pooling_mode = 'cls'", "the layers of model"),
    ("embeddings=True", "embeddings=False", "model.normalize_embeddings"),
    ("encoder.encode", "encoder.encode_query", "model"),
    ("batch_size=4", "batch_size=8"),
    ("pass", "model(['a', 'b a'], prompt_name='query')"),
)


def identify(source, folder, run_name):
    """Write a job's files, run its script, and return its identity."""
    for text in f"scorer.py\n{source}".split("# file: "):
        name, _, content = text.partition("\n")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    sys.path[:0] = [str(folder), str(folder / "site-packages")]
    try:
        if run_name == "__main__":
            found = runpy.run_path(str(folder / "scorer.py"), run_name=run_name)
        else:
            found = vars(importlib.import_module("scorer"))
        return identity_of({name: found.get(name) for name in ("model", "prepare")})
    finally:
        del sys.path[:2]
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__")).startswith(str(folder)):
                del sys.modules[name]


@pytest.fixture(scope="module")
def identities(tmp_path_factory):
    """For each job, its identity as a script, and a list of those of its edits, the first empty."""
    for library in (
        "sentence_transformers",
        "peft",
        "sklearn",
        "pydantic",
        "polars",
        "pandas",
        "pyarrow",
    ):
        if importlib.util.find_spec(library) is None:
            pytest.skip(f"needs {library}")
    folders = {name: tmp_path_factory.mktemp("jobs") for name in ("__main__", "scorer")}
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, folder, name],
            env=os.environ | {"PYTHONHASHSEED": str(seed), "GLOO_SOCKET_IFNAME": "lo"},
        )
        for seed, (name, folder) in enumerate(folders.items(), 1)
    ]
    assert [process.wait() for process in processes] == [0, 0]
    first, edited = (json.loads((f / "found.json").read_text()) for f in folders.values())
    return {name: (first[name][0], edited[name]) for name in JOBS}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_is_the_same_in_another_process_and_folder(identities, name):
    first, edited = identities[name]
    assert changes(edited[0], first) == []
    assert not any("secret" in key or os.sep in key for key in first)
    assert len(json.dumps(first)) < 2000


@pytest.mark.parametrize("name", JOBS)
def test_an_edit_is_named_if_it_can_change_a_result(identities, name):
    first, edited = identities[name]
    wrong = {}
    for (old, new, *expected), identity in zip(JOBS[name][1], edited[1:], strict=True):
        found = changes(identity, first)
        if not (found if expected == [...] else found == expected):
            wrong[old, new] = found
    assert wrong == {}


def differs(first, second):
    return changes(identity_of({"model": first}), identity_of({"model": second}))


@pytest.mark.parametrize("decorate", [functools.cache, functools.partialmethod, torch.no_grad()])
def test_a_decorated_call_counts(decorate):
    def scorer(factor):
        return type("Scorer", (), {"__call__": decorate(lambda self, x: factor * x)})()

    assert differs(scorer(1), scorer(2)) and not differs(scorer(1), scorer(1))


def test_an_entry_may_match_any_earlier_identity():
    before, after = {"calls": "0", "code": "a"}, {"calls": "9", "code": "a", "cache": "c"}
    assert changes(before, before, after) == changes(after, before, after) == []
    assert changes({"calls": "0", "code": "a", "cache": "c"}, before, after) == []
    assert changes({"calls": "1", "new": "n"}, before, after) == ["calls", "new", "code"]


def test_another_python_is_named_as_the_cause(monkeypatch):
    def identities():
        jobs = [nn.ReLU(), lambda x: x + len(sys.version_info)]
        return [identity_of({"model": model}) for model in jobs]

    library, own = identities()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, 99))
        library_then, own_then = identities()
    assert changes(library, library_then) == []
    assert changes(own, own_then | {"the code of model": "other"}) == ["the Python version"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert",
    [
        *(
            functools.partial(torch.Tensor.to, dtype=dtype)
            for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.complex64)
        ),
        lambda x: x.sum(),
        lambda x: x.t()[:1, :1],
        lambda x: x[:1].expand(3, 2),
        lambda x: (x * 1j).conj(),
        lambda x: (x * 1j).conj().imag,
        lambda x: x.to_sparse(),
        lambda x: x.to_sparse_csr(),
        lambda x: x.to_mkldnn(),
        lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
        lambda x: torch.nested.nested_tensor(list(x)),
        lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged),
        lambda x: torch.masked.masked_tensor(torch.ones(2, 2), x > 0),
        lambda x: x.as_subclass(type("Tagged", (torch.Tensor,), {})),
        lambda x: x.requires_grad_() * 2,
    ],
)
def test_every_kind_of_tensor_counts_by_its_values(convert):
    first, same, other = (convert(torch.tensor([[n, 0], [2.0, 3]])) for n in (1, 1, 0))
    assert differs(first, same) == []
    assert differs(first, other) == ["model"]


def test_tensors_without_values():
    assert differs(nn.LazyLinear(2), nn.LazyLinear(2)) == []
    assert differs(nn.Linear(2, 2, device="meta"), nn.Linear(2, 2, device="meta")) == []
    assert differs(torch.ones(0, 2), torch.ones(0, 3)) == ["model"]


def test_weights_can_be_resized_afterwards():
    weights = torch.ones(2)
    identity_of({"model": weights})
    assert weights.resize_(100).shape == (100,)


def test_values_that_python_calls_equal_differ():
    values = [
        0,
        0.0,
        -0.0,
        False,
        "0",
        b"0",
        [0],
        (0,),
        {0},
        {0: 0},
        [[0]],
        np.int8(0),
        np.int16(0),
    ]
    values += [["ab", "c"], ["a", "bc"], {"a": 1, "b": 2}, {"b": 2, "a": 1}, "\ud800", 10**5000]
    assert len({identity_of({"option": value})["option"] for value in values}) == len(values)


def test_a_value_deeper_than_the_stack_counts():
    first, same, other = (functools.reduce(lambda x, _: [x], range(3000), n) for n in (1, 1, 0))
    assert differs(first, same) == []
    assert differs(first, other) == ["model"]


def test_an_opaque_object_counts_by_its_type():
    def identity(model, decay):
        def loss(output, target):
            return decay * model.weight.square().sum()

        return identity_of({"loss": loss}, opaque=[model])

    first = identity(nn.Linear(2, 2), 0.1)
    assert changes(identity(nn.Linear(2, 2), 0.1), first) == []
    assert len(changes(identity(nn.Linear(2, 2), 0.2), first)) == 1


def test_an_optimized_model_counts_by_its_weights_and_precision(net):
    def optimized(*steps):
        return Optimized(net, Runner(net, steps))

    assert differs(optimized(), optimized("openvino")) == []
    assert differs(optimized("bfloat16"), optimized("openvino", "bfloat16")) == []
    assert differs(optimized(), optimized("bfloat16")) == ["model"]


def test_a_pretrained_encoder():
    library = pytest.importorskip("sentence_transformers")
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        encoder, other = (library.SentenceTransformer(name, device="cpu") for _ in range(2))
    except OSError:
        pytest.skip(f"needs {name}")
    first = identity_of({"model": encoder})
    assert len(json.dumps(first)) < 2000
    other.encode(["The ferry leaves at noon.", "Yes."])
    assert changes(identity_of({"model": other}), first) == []
    list(other.parameters())[50].data.view(-1)[-1] += 1e-4
    assert changes(identity_of({"model": other}), first) == ["the weights of model"]


def test_notebook_cells(tmp_path, monkeypatch):
    pytest.importorskip("ipykernel")
    from jupyter_client.manager import start_new_kernel

    for variable in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    manager, client = start_new_kernel(cwd=str(tmp_path))

    def run(*cells):
        found = {"changes": "changes(identity_of({'model': model}), first)"}
        reply = client.execute_interactive("\n".join(cells), user_expressions=found, timeout=120)
        return reply["content"]["user_expressions"]["changes"]["data"]["text/plain"]

    helper = "def clean(x):\n    return math.floor(x) > LIMIT"
    model = "class Model:\n    def __call__(self, x):\n        return clean(x)\nmodel = Model()"
    start = "import math\nfrom torchferry._model.identity import *\nLIMIT = 1"
    try:
        assert run(start, helper, model, "first = identity_of({'model': model})") == "[]"
        assert run("# Moved.\n\n", model) == run(helper, "other = 3") == run("model(2)") == "[]"
        assert run("LIMIT = 2") == "['LIMIT in __main__']"
        assert run("LIMIT = 1", helper.replace("floor", "ceil")) == "['the code of __main__.clean']"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    root, run_name = Path(sys.argv[1]), sys.argv[2]
    found = {}
    for name, (source, edits) in JOBS.items():
        sources = [source]
        for old, new, *_ in edits if run_name != "__main__" else ():
            assert source.count(old) == 1, (name, old)
            sources.append(source.replace(old, new))
        found[name] = [identify(s, root / f"{name} {n}", run_name) for n, s in enumerate(sources)]
    (root / "found.json").write_text(json.dumps(found))
