"""Sound, decoded by PyAV to its true end and resampled by soxr."""

import io
import itertools
import operator
import re
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import IO, Any

import av
import numpy as np
import soxr

_MAX_HOURS, _LEAST_RATE = 30, 1000
# FFmpeg's formats whose header states the true length, and the others. Playlists are in neither.
_TIMED = ["mov", "matroska", "flac", "aiff", "au", "wav", "w64", "caf", "nistsphere", "asf"]
_UNTIMED = ["mp3", "ogg", "aac", "ac3", "eac3", "amr", "avi", "mpeg", "mpegts"]
_FORM = operator.attrgetter("sample_rate", "format.name", "layout.name")
_XING = re.compile(rb"(?:Xing|Info)\0\0\0[\x01\x03\x07\x0b\x0f](.{4})", re.DOTALL)


def read_sound(file: IO[bytes], name: str, wanted_rate: int) -> Any:
    samples = bytearray()  # It grows in place, where joining arrays would hold them twice.
    try:
        frames = (frame for part in _chained(file) for frame in _frames(part))
        for (rate, *_), alike in itertools.groupby(frames, _FORM):
            if rate < min(_LEAST_RATE, wanted_rate):
                raise ValueError(f"it claims a rate of {rate} Hz, and the least is {_LEAST_RATE}")
            for mono in _resampled(alike, rate, wanted_rate):
                samples += mono.data
                _check_length(len(samples) / 4 / wanted_rate)
    except (av.FFmpegError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise OSError(f"{name} cannot be read as sound: {reason}.") from error
    return np.frombuffer(samples, np.float32)


def stated_seconds(file: IO[bytes]) -> float:
    with _open(file) as container:
        return _check_length((container.duration or 0) / av.time_base)


def _open(file: IO[bytes], **options: str) -> Any:
    options |= {"protocol_whitelist": "none", "format_whitelist": ",".join(_TIMED + _UNTIMED)}
    file.seek(0)
    return av.open(file, "r", container_options=options, metadata_errors="ignore")


def _check_length(seconds: float) -> float:
    if seconds > _MAX_HOURS * 3600:
        raise ValueError(f"it is longer than the limit of {_MAX_HOURS} hours. Split it")
    return seconds


def _resampled(frames: Iterator[Any], rate: int, wanted_rate: int) -> Iterator[Any]:
    # FFmpeg's own converter starts threads, for which a forked loader's worker would wait forever.
    waiting = av.AudioFifo()
    stream = soxr.ResampleStream(rate, wanted_rate, 1)
    for frame in itertools.chain(frames, [None]):
        if frame is not None:
            frame.pts = None
            waiting.write(frame)
        if (frame is None or waiting.samples >= 2**15) and (block := waiting.read()):
            values = block.to_ndarray()
            if values.dtype.kind != "f":  # Only 8-bit samples are unsigned.
                top = 2 ** (8 * values.itemsize - 1)
                values = values.astype(np.float32) / top - (values.itemsize == 1)
            channels = values if block.format.is_planar else values.reshape(block.samples, -1).T
            # `mean` is several times slower along so short an axis.
            mono = np.float32(sum(channels[1:], channels[0]) / len(channels))
            yield mono if rate == wanted_rate else stream.resample_chunk(mono)
    yield stream.resample_chunk(np.zeros(0, np.float32), last=True)


def _frames(file: IO[bytes]) -> Iterator[Any]:
    """Yield all that the first track of sound holds. Raise if the file is shorter than it says."""
    with _open(file, ignore_length=str(int(_wav_goes_on(file)))) as container:
        if not container.streams.audio:
            raise ValueError("it has no sound")
        track = container.streams.audio[0]
        kind = container.format.name.split(",")[0]
        stated = _check_length((container.duration or 0) / av.time_base) if kind in _TIMED else 0
        reached, decoded = 0.0, 0.0
        for packet in container.demux():
            end = (packet.pts or 0) + (packet.duration or 0)  # The picture may outlast the sound.
            reached = max(reached, end * float(packet.time_base or 0))
            if packet.is_corrupt and kind != "wav":
                raise ValueError("it is damaged or cut short")
            # Tags stand between the frames of MP3s that were joined.
            with suppress(av.InvalidDataError) if kind == "mp3" else nullcontext():
                for frame in packet.decode() if packet.stream is track else ():
                    decoded += frame.samples / frame.sample_rate
                    yield frame
        if kind == "mp3":
            stated = _seconds_in_xing(file, track.rate)
            reached = decoded
        if reached < stated - (2 if container.streams.video and kind != "mp3" else 0.2):
            raise ValueError(f"it is cut short, after {reached:.1f} of {stated:.1f} seconds")


def _seconds_in_xing(file: IO[bytes], rate: int) -> float:
    """Return the length that an MP3 states, if it does. FFmpeg's may be a guess from the size."""
    start = _bytes_at(file, 0, 10)
    tag = sum(byte << 7 * n for n, byte in enumerate(start[:5:-1])) if start[:3] == b"ID3" else 0
    found = _XING.search(_bytes_at(file, tag, 64))
    return int.from_bytes(found[1], "big") * (1152 if rate > 24000 else 576) / rate if found else 0


def _wav_goes_on(file: IO[bytes]) -> bool:
    """Whether a recorder wrote more than its header says. Raise if a WAV has less."""
    size = file.seek(0, io.SEEK_END)
    start = _bytes_at(file, 0, 8)
    stated = int.from_bytes(start[4:], "little") + 8 if start[:4] == b"RIFF" else size
    is_stand_in = abs(stated - 2**31) < 2**16 or stated > 2**32 - 2**16
    if size < stated - 16 and not is_stand_in:
        raise ValueError(f"it is cut short, after {size:,} of {stated:,} bytes")
    return size > stated + 4096 and _bytes_at(file, stated, 3) not in (b"ID3", b"id3", b"LIS")


def _bytes_at(file: IO[bytes], offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


def _chained(file: IO[bytes]) -> Iterator[IO[bytes]]:
    """Yield each recording of a chained Ogg, as FFmpeg cannot change its form. Others are one."""
    size = file.seek(0, io.SEEK_END)
    starts = [0]
    at = 0
    was_first = True
    while (page := _bytes_at(file, at, 27)).startswith(b"OggS"):
        if (at_first := len(page) == 27 and page[5] & 2 > 0) and not was_first:
            starts.append(at)
        at = at + 27 + page[-1] + sum(file.read(page[-1]))
        was_first = at_first
    if at > size:
        raise ValueError("it is cut short")
    for start, stop in itertools.pairwise([*starts, size]):
        yield file if len(starts) == 1 else io.BytesIO(_bytes_at(file, start, stop - start))
