"""Write down what is said in each recording in a folder."""

import argparse
from functools import partial

from transformers import pipeline

import torchferry as ferry

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("recordings", help="a folder or a glob")
parser.add_argument("--out", default="runs/transcripts.csv")
parser.add_argument("--model", default="openai/whisper-base")
args = parser.parse_args()

pipe = pipeline("automatic-speech-recognition", args.model)
# Whisper needs timestamps for more than 30 seconds of sound. They go in a column `chunks`.
options = {"return_timestamps": True} if pipe.model.config.model_type == "whisper" else {}
transcribe = partial(pipe, **options)
clips = ferry.read.audio(args.recordings, sample_rate=pipe.feature_extractor.sampling_rate)
ferry.predict_table(transcribe, clips, out=args.out, resume=True, max_errors=10, device="auto")
print(f"Saved {args.out}")
