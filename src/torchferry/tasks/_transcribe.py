"""`Transcribe`: the words in a recording."""

import itertools
from typing import Any

from torchferry.tasks._loading import load, quietly
from torchferry.tasks._pretrained import Call, PipelineTask, check_pipeline_options
from torchferry.tasks._rows import sound_of
from torchferry.tasks._tokens import WINDOWED

_SECONDS = 30  # Of a window.


class Transcribe(PipelineTask):
    """Gives the column `text`, for sound of any length.

    Args:
        model: A speech recognizer, such as Whisper or wav2vec2.
        language: What Whisper is to hear, such as `"de"`. By default it finds that out.
        timestamps: Adds the column `chunks`: pieces of the text, with their first and last second.
    """

    def __init__(
        self,
        model: Any,
        *,
        language: str | None = None,
        timestamps: bool = False,
        **options: Any,
    ) -> None:
        timestamps = options.pop("return_timestamps", timestamps)
        pipeline = load(model, options, "automatic-speech-recognition")
        check_pipeline_options(options, pipeline, Transcribe)
        super().__init__(pipeline, {"language": language, "timestamps": timestamps}, options)
        self._has_chunks = bool(timestamps or options.get("return_language"))
        self._is_whisper, self._is_ctc = pipeline.type.endswith("whisper"), "ctc" in pipeline.type
        if language is not None:
            if not self._is_whisper:
                raise ValueError("Only Whisper can be told the language. Leave that option out.")
            self._options["language"] = language
        if timestamps:
            self._options["return_timestamps"] = "word" if self._is_ctc else timestamps

    def _prepare(self, rows: list[Any]) -> list[tuple[Call, bool]]:
        rate = self.owner.feature_extractor.sampling_rate
        # Whisper finds each next window by its timestamps. Only CTC can join windows that overlap.
        chunked = {"chunk_length_s": _SECONDS, "stride_length_s": None if self._is_ctc else 0}
        if_long = {"return_timestamps": True} if self._is_whisper else chunked
        calls, sounds = [], [sound_of(row, rate) for row in rows]
        for is_long, group in itertools.groupby(sounds, lambda sound: len(sound) > _SECONDS * rate):
            alike, defaults = list(group), if_long if is_long else {}
            calls.append((self._preprocess(alike, len(alike), **defaults), is_long))
        return calls

    def _run(self, calls: list[tuple[Call, bool]]) -> dict[str, Any]:
        with quietly():  # Whisper's pipeline warns of its own arguments, which no user can change.
            results = [result for (finish, _), _ in calls for result in finish()]
        self.counts[WINDOWED] += sum(len(counts) for (_, counts), is_long in calls if is_long)
        names = ("text", "chunks") if self._has_chunks else ("text",)
        return {name: [result[name] for result in results] for name in names}
