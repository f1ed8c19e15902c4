"""`audio`: sound files as rows, decoded by soundfile and resampled by soxr."""

from typing import IO, Any

import numpy as np

from torchferry._base.extras import require
from torchferry._base.options import check_integer
from torchferry._convert.arrays import Array
from torchferry.read._files import Files, Item, Labels, Paths, opened


def audio(
    paths: Paths, *, sample_rate: int = 16000, labels: Labels = False, workers: int | None = None
) -> Files:
    """`Rows` of sound, each a mono float32 array. It has `.paths`, and with labels `.classes`.

    Rows differ in length, so pad them with `prepare`: `ferry.Ragged` or a feature extractor will
    do. `predict` batches them by the lengths in their headers. This needs the `audio` extra.

    Args:
        paths: A folder, with its subfolders, a glob, or a column of paths, of bytes or of
            Hugging Face's `{"bytes": ..., "path": ...}`.
        sample_rate: Samples a second. Files of other rates are resampled.
        labels: `True` pairs each row with the number of its subfolder among `.classes`. A list of
            names, such as `train.classes`, fixes the numbering.
        workers: Threads that decode ahead of the model. `None` is one for each core.
    """
    return Audio(paths, sample_rate, labels, workers)


class Audio(Files):
    _kind = "sound"
    # libsndfile cannot read the last three. They fail as rows, and are not silently left out.
    _extensions = (
        *(".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".aifc", ".au"),
        *(".caf", ".w64", ".rf64", ".sph", ".m4a", ".aac", ".wma"),
    )
    _stacking_fix = (
        "Sounds differ in length. Pass prepare=ferry.Ragged to pad them with zeros, or your "
        "model's feature extractor. With labels, prepare gets a list of (sound, label) pairs."
    )

    def __init__(self, paths: Paths, sample_rate: int, labels: Labels, workers: int | None) -> None:
        require("soundfile", "audio")
        require("soxr", "audio")
        self.sample_rate = check_integer("sample_rate", sample_rate)
        super().__init__(paths, labels, workers, length=self._samples_in)

    def _options(self) -> dict[str, object]:
        return {"sample_rate": self.sample_rate}

    def _samples_in(self, item: Item) -> int:
        """0 if the header cannot be read, so that the error comes when that row is loaded."""
        if item is None:
            return 0
        try:
            with opened(item) as raw, _open(raw) as file:
                # A stream of unknown length claims the largest integer.
                return min(
                    round(float(file.frames) * self.sample_rate / int(file.samplerate)), 2**40
                )
        except Exception:
            return 0

    def _read(self, file: IO[bytes], name: str) -> Array:
        import soxr

        try:
            with _open(file) as sound:
                rate, channels = sound.samplerate, sound.read(dtype="float32", always_2d=True).T
        # A damaged header may claim terabytes, which a smaller batch would not cure.
        except (RuntimeError, TypeError, ValueError, MemoryError) as error:
            reason = str(getattr(error, "error_string", error)).rstrip(".")
            if "does not exist" in reason:  # libsndfile says so of an MP3 that it cannot parse.
                reason = "Format not recognised"
            raise OSError(
                f"{name} cannot be read as sound: {reason}. "
                "It is damaged, or must be converted to WAV, FLAC, MP3 or Ogg."
            ) from error
        # `mean` is several times slower along so short an axis.
        mono: Array = sum(channels[1:], channels[0]) / len(channels)
        return (
            mono
            if rate == self.sample_rate
            else np.asarray(soxr.resample(mono, rate, self.sample_rate))
        )


def _open(file: IO[bytes]) -> Any:
    import soundfile

    return soundfile.SoundFile(file)
