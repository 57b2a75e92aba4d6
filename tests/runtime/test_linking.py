"""The builds of the engine share inline functions, and the linker keeps one copy of each."""

import platform
import re
import shutil
import subprocess

import pytest

# What only code for AVX2 or later holds, and what only code for AVX-512 holds.
MARKS = {"avx2": r"\tv[a-z]\w+ .*%[xyz]mm", "avx512": r"%zmm|%k[0-7]|%[xy]mm(1[6-9]|[23]\d)"}


def test_wide_instructions_stay_in_the_functions_of_their_instruction_set(library):
    if platform.machine() != "x86_64" or not shutil.which("objdump"):
        pytest.skip("it reads x86-64 code with objdump")
    command = ["objdump", "--disassemble", "--demangle", "--no-show-raw-insn", library.file]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    functions = re.findall(r"^\w+ <(.*)>:\n((?:.+\n)*)", listing, re.M)
    for instruction_set, owners in [("avx2", r"::avx(2|512)::"), ("avx512", "::avx512::")]:
        wide = [name for name, code in functions if re.search(MARKS[instruction_set], code)]
        # The compiler's clones of a function are private to their object.
        shared = [name for name in wide if not re.search(rf"{owners}|\[clone ", name)]
        assert wide and not shared
