"""Runs builds of examples/stream_wav.c on a model that halves its frames. It needs Python alone."""

import array
import subprocess
import sys
import tempfile
import wave
from pathlib import Path

MODEL = Path(__file__).parent / "stored" / "halving.cprt"  # Its frames have 8 samples.
SAMPLES = array.array("h", (i * 7919 % 20_001 - 10_000 for i in range(1001)))

for program in sys.argv[1:]:
    with tempfile.TemporaryDirectory() as folder:
        given, made = f"{folder}/in.wav", f"{folder}/out.wav"
        with wave.open(given, "wb") as file:
            file.setparams((1, 2, 16_000, 0, "NONE", ""))
            file.writeframes(SAMPLES.tobytes())
        subprocess.run([program, MODEL, given, made, "4"], check=True)  # Two frames overlap.
        with wave.open(made) as file:
            assert file.getframerate() == 16_000 and file.readframes(2000) == SAMPLES.tobytes()
    print(f"{Path(program).name} passed.")
