import io
import wave

import av
import numpy as np
import pytest
import soundfile
from torch import nn

import torchferry as ferry
from torchferry._formats import sound
from torchferry.read import audio


def tone(rate, seconds=0.5, pitch=440):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(round(rate * seconds)) / rate)


def write_wav(path, channels, rate=16000, width=2):
    """With the standard library, which shares no code with FFmpeg."""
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


class Pipe(io.BytesIO):
    """An encoder cannot go back in it to fill in a header."""

    def seekable(self):
        return False


def encoded(kind, codec, rate=48000, seconds=3, file=None, **options):
    """What FFmpeg writes for a tone."""
    file = file or io.BytesIO()
    with av.open(file, "w", kind, options=options) as container:
        stream = container.add_stream(codec, rate, layout="mono", bit_rate=64000)
        samples = np.float32(tone(rate, seconds))[None]
        frame = av.AudioFrame.from_ndarray(samples, "flt", "mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def by_libsndfile(kind, rate=16000, subtype=None):
    soundfile.write(file := io.BytesIO(), tone(rate, 3), rate, subtype, format=kind)
    return file.getvalue()


def with_sizes(wav, riff, data):
    return wav[:4] + riff.to_bytes(4, "little") + wav[8:40] + data.to_bytes(4, "little") + wav[44:]


WHOLE = {
    "a.wav": lambda: by_libsndfile("WAV"),
    "a.aiff": lambda: by_libsndfile("AIFF"),
    "a.caf": lambda: by_libsndfile("CAF"),
    "a.flac": lambda: by_libsndfile("FLAC"),
    "a.ogg": lambda: by_libsndfile("OGG"),
    "a.mp3": lambda: by_libsndfile("MP3"),
    "tagged.mp3": lambda: encoded("mp3", "libmp3lame"),
    "gsm.wav": lambda: by_libsndfile("WAV", 8000, "GSM610"),
    "a.opus": lambda: encoded("ogg", "libopus"),
    "a.m4a": lambda: encoded("ipod", "aac"),
    "m4a.mp3": lambda: encoded("ipod", "aac"),
    "a.mp4": lambda: encoded("mp4", "aac"),
    "a.mkv": lambda: encoded("matroska", "flac"),
    "a.webm": lambda: encoded("webm", "libopus"),
    "a.wma": lambda: encoded("asf", "wmav2"),
}
WITHOUT_LENGTH = {
    "a.aac": lambda: encoded("adts", "aac"),
    "piped.wav": lambda: encoded("wav", "pcm_s16le", file=Pipe()),
    "piped.flac": lambda: encoded("flac", "flac", file=Pipe()),
    "piped.webm": lambda: encoded("webm", "libopus", file=Pipe()),
    "unfinished.wav": lambda: with_sizes(by_libsndfile("WAV"), 36, 0),
    "stale.wav": lambda: with_sizes(by_libsndfile("WAV"), 8036, 8000),
}


@pytest.mark.parametrize("name", WHOLE | WITHOUT_LENGTH)
def test_a_recording_is_found_and_read_to_its_end(name, tmp_path):
    (tmp_path / name).write_bytes((WHOLE | WITHOUT_LENGTH)[name]())
    (row,) = audio(tmp_path)
    assert len(row) / 16000 == pytest.approx(3, abs=0.1)
    assert abs(np.fft.rfft(row[-17600:-1600])).argmax() == 440


@pytest.mark.parametrize("name", WHOLE)
def test_a_recording_that_is_cut_short_fails(name):
    data = WHOLE[name]()
    with pytest.raises(OSError, match="cannot be read as sound"):
        audio([data[: len(data) * 4 // 5]])[0]


@pytest.mark.parametrize(
    "names", [("a.mp3", "tagged.mp3"), ("tagged.mp3",) * 2, ("a.ogg", "a.opus")]
)
def test_recordings_that_were_joined_are_all_read(names):
    (row,) = audio([b"".join(WHOLE[name]() for name in names)])
    assert len(row) / 16000 == pytest.approx(6, abs=0.2)


def test_amr_is_read():
    frame = b"\x3c" + bytes(31)  # 20 ms at the highest bit rate.
    assert len(audio([b"#!AMR\n" + frame * 150])[0]) == 3 * 16000


@pytest.mark.parametrize("kind", ["FLAC", "OGG", "WAV"])
def test_many_channels_are_averaged(kind):
    gains = np.linspace(0.5, 1.5, 8 if kind == "FLAC" else 10)
    soundfile.write(file := io.BytesIO(), tone(16000)[:, None] * gains, 16000, format=kind)
    np.testing.assert_allclose(
        audio([file.getvalue()])[0][800:7200], tone(16000)[800:7200], atol=0.05
    )


def test_a_variable_rate_mp3_with_no_index_is_read_to_its_end():
    samples = np.concatenate([np.random.default_rng(0).uniform(-0.5, 0.5, 22050), np.zeros(242550)])
    soundfile.write(
        file := io.BytesIO(),
        samples,
        44100,
        format="MP3",
        bitrate_mode="VARIABLE",
        compression_level=0.1,
    )
    assert b"Xing" in file.getvalue()
    (row,) = audio([file.getvalue().replace(b"Xing", bytes(4))])
    assert len(row) / 16000 == pytest.approx(6, abs=0.1)


@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile a.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\na.wav\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_opens_no_other_file(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_wav("a.wav", [tone(16000)])
    (tmp_path / "list.mp3").write_text(text)
    with pytest.raises(OSError, match="cannot be read as sound"):
        audio("list.mp3")[0]


@pytest.mark.parametrize("name", ["a.flac", "piped.flac"])
def test_a_recording_over_the_limit_is_refused(name, monkeypatch):
    monkeypatch.setattr(sound, "_MAX_HOURS", 2 / 3600)
    with pytest.raises(OSError, match="longer than the limit"):
        audio([(WHOLE | WITHOUT_LENGTH)[name]()])[0]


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
    model, sizes, reads, read = nn.Conv1d(1, 64, 3), [], [], sound.read_sound
    monkeypatch.setattr(sound, "read_sound", lambda *given: reads.append(1) or read(*given))

    def call(model, x):
        sizes.append(len(x))
        return model(x[:, None]).amax(2)

    rows = audio([tmp_path / "bad.wav", *paths, None, tmp_path / "gone.wav"])
    with pytest.raises(OSError, match=r"bad\.wav"):
        ferry.predict(model, rows, prepare=ferry.Ragged, call=call)
    assert sum(sizes) >= 20 and max(sizes) < 5
    assert len(reads) < 36  # No file is decoded only to measure it.
