import wave

import numpy as np
import pytest
import soundfile
from torch import nn

import torchferry as ferry
from torchferry.read import audio


def tone(rate, seconds=0.5, pitch=440):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(round(rate * seconds)) / rate)


def write_wav(path, channels, rate=16000, width=2):
    """With the standard library, which shares no code with libsndfile."""
    values = np.rint(np.stack(channels, 1) * 2 ** (8 * width - 1)).astype("<i4") + 128 * (
        width == 1
    )
    with wave.open(str(path), "wb") as file:
        file.setparams((len(channels), width, rate, 0, "NONE", ""))
        file.writeframes(values.reshape(-1, 1).view(np.uint8)[:, :width].tobytes())
    return path


@pytest.mark.parametrize("wanted_rate", [16000, 22050])
@pytest.mark.parametrize("rate", [8000, 16000, 44100, 96000])
@pytest.mark.parametrize(("width", "gains"), [(1, [1]), (2, [1]), (3, [1.5, 0.5]), (4, [1] * 6)])
def test_any_sound_is_mono_float32_at_the_rate(width, gains, rate, wanted_rate, tmp_path):
    write_wav(tmp_path / "a.wav", [gain * tone(rate) for gain in gains], rate, width)
    (row,) = audio(tmp_path, sample_rate=wanted_rate)
    assert row.dtype == np.float32 and row.shape == (wanted_rate // 2,)
    tolerance = 0.01 if width == 1 else 1e-4
    np.testing.assert_allclose(row[400:-400], tone(wanted_rate)[400:-400], atol=tolerance)


def test_what_is_too_high_for_the_rate_is_filtered_out(tmp_path):
    (row,) = audio(write_wav(tmp_path / "a.wav", [tone(48000, pitch=12000)], 48000))
    assert abs(row[400:-400]).max() < 1e-3


@pytest.mark.parametrize("name", ["a.FLAC", "a.mp3", "a.ogg", "a.aiff"])
def test_other_formats(name, tmp_path):
    soundfile.write(tmp_path / name, tone(48000), 48000)
    (row,) = audio(tmp_path)
    np.testing.assert_allclose(row[800:7200], tone(16000)[800:7200], atol=0.05)


@pytest.mark.parametrize("rate", [16000, 44100])
def test_a_header_alone_is_an_empty_row(rate, tmp_path):
    (row,) = audio(write_wav(tmp_path / "a.wav", [np.zeros(0)] * 2, rate))
    assert row.shape == (0,) and row.dtype == np.float32


def test_truncated_sound(tmp_path):
    soundfile.write(tmp_path / "a.flac", tone(16000, 2), 16000)
    for path in (tmp_path / "a.flac", write_wav(tmp_path / "b.wav", [tone(16000)])):
        path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(OSError, match=r"a\.flac' cannot be read"):
        audio(tmp_path)[0]
    np.testing.assert_allclose(audio(tmp_path)[1], tone(16000)[:-1000], atol=1e-4)


def test_a_header_that_claims_too_much_is_no_lack_of_memory(tmp_path):
    soundfile.write(path := tmp_path / "a.flac", np.zeros((100, 8)), 16000)
    content = bytearray(path.read_bytes())
    content[21] |= 0x0F  # The top bits of the count of samples.
    path.write_bytes(content)
    with pytest.raises(OSError, match=r"a\.flac' cannot be read"):
        ferry.predict(lambda x: x, audio(path))


def test_rows_are_batched_by_length_after_resampling(tmp_path):
    for number, (rate, seconds) in enumerate(
        [(48000, 0.1), (8000, 0.5), (8000, 0.1), (48000, 0.5)]
    ):
        write_wav(tmp_path / f"{number}.wav", [tone(rate, seconds)], rate)
    shapes = []
    ferry.predict(
        lambda x: shapes.append(x.shape) or x.sum(1), audio(tmp_path), prepare=ferry.Ragged
    )
    assert shapes[-2:] == [(2, 8000), (2, 1600)]


def test_without_prepare_the_error_says_what_to_do(tmp_path):
    paths = [write_wav(tmp_path / f"{n}.wav", [np.zeros(n)]) for n in (100, 99)]
    with pytest.raises(ValueError, match=r"differ in length\. Pass prepare=ferry\.Ragged"):
        ferry.predict(lambda x: x, audio(paths))


def test_a_bad_header_neither_stops_the_others_nor_spoils_the_batch_size(tmp_path, monkeypatch):
    paths = [write_wav(tmp_path / f"{n}.wav", [tone(16000, 1 + n / 100)]) for n in range(20)]
    (tmp_path / "bad.wav").write_bytes(b"RIFF")
    model, sizes, reads, read = nn.Conv1d(1, 64, 3), [], [], soundfile.SoundFile.read
    monkeypatch.setattr(soundfile.SoundFile, "read", lambda f, **k: reads.append(1) or read(f, **k))

    def call(model, x):
        sizes.append(len(x))
        return model(x[:, None]).amax(2)

    rows = audio([tmp_path / "bad.wav", *paths, None, tmp_path / "gone.wav"])
    with pytest.raises(OSError, match=r"bad\.wav"):
        ferry.predict(model, rows, prepare=ferry.Ragged, call=call)
    assert sum(sizes) >= 20 and max(sizes) < 5
    assert len(reads) < 36  # No file is decoded only to measure it.
