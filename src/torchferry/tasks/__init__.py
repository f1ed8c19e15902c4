"""Hugging Face models that take raw rows, such as texts, photos or recordings.

A task goes wherever a model goes, and can be called on a list of rows. Its `model` is a name or a
folder, which is loaded with `dtype=` and `revision=`, or a pipeline or encoder that you loaded.
Other keywords are those of the library's own call. This needs the `tasks` extra.
"""

from torchferry.tasks._choose import Choose
from torchferry.tasks._classify import Classify, Entities
from torchferry.tasks._embed import Embed, Rerank
from torchferry.tasks._extract import Extract
from torchferry.tasks._generate import Generate
from torchferry.tasks._transcribe import Transcribe

__all__ = ["Choose", "Classify", "Embed", "Entities", "Extract", "Generate", "Rerank", "Transcribe"]
