"""Write down what is said in each recording in a folder."""

import argparse

import torchferry as ferry

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("recordings", help="a folder or a glob")
parser.add_argument("--out", default="runs/transcripts.csv")
parser.add_argument("--model", default="openai/whisper-base")
args = parser.parse_args()

transcribe = ferry.tasks.Transcribe(args.model)
clips = ferry.read.audio(args.recordings, sample_rate=transcribe.sample_rate)
ferry.predict_table(transcribe, clips, out=args.out, resume=True, max_errors=10, device="auto")
print(f"Saved {args.out}")
