"""Speaks a text into a WAV file with Piper, a library written for ONNX Runtime. It needs piper-tts."""

import argparse
import wave

from huggingface_hub import hf_hub_download

import graphkiln.compat.onnxruntime

REPOSITORY, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def speak(text: str, output: str, path: str | None) -> None:
    graphkiln.compat.onnxruntime.install()  # Before anything imports onnxruntime.
    from piper import PiperVoice

    if path is None:
        hf_hub_download(REPOSITORY, f"{VOICE}.json")
        path = hf_hub_download(REPOSITORY, VOICE)
    voice = PiperVoice.load(path)
    with wave.open(output, "wb") as file:
        file.setparams((1, 2, voice.config.sample_rate, 0, "NONE", ""))
        for sentence in voice.synthesize(text):
            file.writeframes(sentence.audio_int16_bytes)
        print(f"{output}: {file.getnframes() / file.getframerate():.1f} s of speech")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("output", metavar="FILE.wav")
    parser.add_argument("--voice", metavar="FILE.onnx", help="a Piper voice, with its .onnx.json beside it")
    arguments = parser.parse_args()
    speak(arguments.text, arguments.output, arguments.voice)
