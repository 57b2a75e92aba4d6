"""Runs builds of examples/stream_wav.c on a model that halves its frames. It needs Python alone."""

import array
import struct
import subprocess
import sys
import tempfile
import wave
from pathlib import Path

MODEL = Path(__file__).parent / "stored" / "halving.cprt"  # Its frames have 8 samples.
SAMPLES = array.array("h", (i * 7919 % 20_001 - 10_000 for i in range(70_001)))
PCM, RATE = SAMPLES.tobytes(), 96_000


def chunk(name, content, size=None):
    return name + struct.pack("<I", len(content) if size is None else size) + content


def wav(data=PCM, *, encoding=1, bits=16, channels=1, more=b"", notes=b"", size=None):
    frame = channels * bits // 8
    described = struct.pack("<HHIIHH", encoding, channels, RATE, RATE * frame, frame, bits) + more
    chunks = chunk(b"fmt ", described) + notes + chunk(b"data", data, size)
    return chunk(b"RIFF", b"WAVE" + chunks, size or None)


EXTENSION = struct.pack("<HHI", 22, 16, 4) + bytes.fromhex("0100000000001000800000aa00389b71")
READ = {
    "plain": wav(),
    "extensible": wav(encoding=0xFFFE, more=EXTENSION),
    "written to a pipe": wav(size=2**32 - 1),
    "with notes": wav(notes=chunk(b"JUNK", b"odd") + b"\0"),
    "in 24 bits": wav(b"".join(struct.pack("<xh", x) for x in SAMPLES), bits=24),
    "in floats": wav(array.array("f", (x / 2**15 for x in SAMPLES)).tobytes(), encoding=3, bits=32),
}
REFUSED = {"is not mono": wav(channels=2), "has no samples": wav(size=0), "in.wav: ": b"text" * 99}

for program in sys.argv[1:]:
    with tempfile.TemporaryDirectory() as folder:
        given, made = Path(folder, "in.wav"), Path(folder, "out.wav")
        command = [program, MODEL, given, made, "4"]  # Two frames overlap.
        for message, content in REFUSED.items():
            given.write_bytes(content)
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == 1 and message in done.stderr and not made.exists(), message
        for name, content in READ.items():
            given.write_bytes(content)
            subprocess.run(command, check=True)
            with wave.open(str(made)) as file:
                assert file.getframerate() == RATE and file.readframes(10**6) == PCM, name
    print(f"{Path(program).name} passed.")
