import contextlib
import gzip
import unicodedata

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from PIL import Image

from experiments.config import reading
from experiments.data import pictures, text, tokens
from experiments.tasks.language import Language
from experiments.tasks.translation import Translation

LINES = "Café crème für Zoë\nпривет мир\n日本語 の 文\nمرحبا 🙂 x\n"
FORMS = {
    "BOM": lambda t: t.encode("utf-8-sig"),
    "CRLF": lambda t: t.replace("\n", "\r\n").encode(),
    "CR": lambda t: t.replace("\n", "\r").encode(),
    "UTF-16 LE": lambda t: f"\ufeff{t}".replace("\n", "\r\n").encode("utf-16-le"),
    "UTF-16 BE": lambda t: f"\ufeff{t}".encode("utf-16-be"),
    "UTF-32": lambda t: t.encode("utf-32"),
    "decomposed": lambda t: unicodedata.normalize("NFD", t).encode(),
    "joined files": lambda t: t.replace("\n", "\n\ufeff").encode(),
}
LAYOUTS = {
    "blank lines": lambda t: ("\n" + t.replace("\n", "\n \n") + "\n\n").encode(),
    "no last line end": lambda t: t.rstrip().encode(),
    "spaces": lambda t: t.replace("\n", " \t\n ").encode(),
}
every_form = pytest.mark.parametrize("form", (FORMS | LAYOUTS).values(), ids=[*FORMS, *LAYOUTS])


@pytest.fixture
def place(tmp_path):
    (tmp_path / "my données 文").mkdir()
    return tmp_path / "my données 文"


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_text_as_people_save_it_is_the_same_text(form, place):
    (place / "a b").write_bytes(form(LINES))
    assert text.read(place / "a b") == LINES


@every_form
def test_so_are_its_words(form, place):
    (place / "clean").write_text(LINES * 20, "utf-8")
    (place / "saved").write_bytes(form(LINES * 20))
    clean, saved = (Language(place / n, unit="word", window=2).facts() for n in ("clean", "saved"))
    assert saved | {"text": "clean"} == clean and "Zoë" in clean["vocabulary"]


@every_form
def test_so_is_a_parallel_corpus_even_if_one_side_alone_was_saved_so(form, place):
    def facts(target):
        for split in ("train", "valid", "test"):
            (place / f"{split}.a").write_text(LINES.upper(), "utf-8")
            (place / f"{split}.b").write_bytes(target)
        return Translation(
            "a", "b", *(place / s for s in ("train", "valid", "test")), min_count=1
        ).facts()

    assert facts(form(LINES)) == facts(LINES.encode())


@every_form
def test_so_is_a_config(form, place):
    (place / "a b.toml").write_bytes(form('title = "Zoë 文"\n[training]\nsteps = 5\n'))
    config = reading.read(place / "a b.toml", {})
    assert (config.title, config.training) == ("Zoë 文", {"steps": 5})


@pytest.mark.parametrize(
    "source, target, message",
    [
        ("a\nb\nc", "x\ny", "has 3 sentences and .* has 2"),
        ("a\n\nc", "x\ny\nz", "Line 2 of .*source is blank"),
        ("a\n\nc\nd", "x\ny\n\nz", "Line 2 of .*source is blank"),
        ("a " * 1001, "x", "limit of 1,000"),
    ],
    ids=range(4),
)
def test_a_corpus_that_may_be_shifted_is_refused(source, target, message, tmp_path):
    (tmp_path / "source").write_text(source)
    (tmp_path / "target").write_text(target)
    with pytest.raises(ValueError, match=message):
        text.read_parallel(tmp_path / "source", tmp_path / "target")


def test_too_large_a_text_is_refused_unread(tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(10**11)
    with pytest.raises(ValueError, match="100,000,000,000 is over the limit"):
        text.read(tmp_path / "large")


@hypothesis.given(st.lists(st.text(min_size=1), min_size=1, max_size=3))
def test_characters_spell_their_text(texts):
    vocabulary, parts = tokens.characters(texts)
    assert ["".join(vocabulary[i] for i in part) for part in parts] == texts
    assert vocabulary == sorted(set("".join(texts)))


def test_rare_words_become_unknown():
    words = tokens.Vocabulary(tokens.words("a b a\n\nc a b\n"), [tokens.END], 4, 1)
    assert (words.words, words.unknown) == (["<eos>", "<unk>", "a", "b"], 1)
    assert words.encode(tokens.words("b c new")).tolist() == [3, 1, 1, 0]


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


@pytest.mark.parametrize("form", ["idx", "idx.gz", "npz", "png", "rgba png"])
def test_pictures_are_the_same_in_every_form(form, place, rng):
    x, y = rng.integers(256, size=(6, 3, 4), dtype=np.uint8), np.uint8([0, 0, 0, 1, 1, 1])
    if form == "npz":
        np.savez(place := place / "a.npz", x_train=x, y_train=y[:, None])
    elif "png" in form:
        for index, label in enumerate(y):
            (place / str(label)).mkdir(exist_ok=True)
            (place / str(label) / "Thumbs.db").touch()
            Image.fromarray(x[index]).convert("L" if form == "png" else "RGBA").save(
                place / f"{label}/{index}.png"
            )
    else:
        for stem in ("train", "t10k"):
            for name, array in {"images-idx3": x, "labels-idx1": y}.items():
                data = gzip.compress(idx(array)) if "gz" in form else idx(array)
                (place / f"{stem}-{name}-ubyte{form[3:]}").write_bytes(data)
    splits, classes = pictures.read(place)
    assert classes == ["0", "1"] and splits["train"][1].tolist() == y.tolist()
    assert np.array_equal(splits["train"][0], x[..., None])


@hypothesis.settings(max_examples=200)
@hypothesis.given(st.integers(0, 40), st.binary(max_size=4), st.integers(0, 4), st.booleans())
def test_a_damaged_idx_file_is_read_or_refused(tmp_path_factory, start, new, cut, packed):
    place = tmp_path_factory.getbasetemp() / "idx"
    place.mkdir(exist_ok=True)
    whole = idx(np.ones((2, 3, 3), np.uint8))
    whole = gzip.compress(whole, mtime=0) if packed else whole
    for stem in ("train", "t10k"):
        (place / f"{stem}-images-idx3-ubyte").write_bytes(
            whole[:start] + new + whole[start + cut :]
        )
        (place / f"{stem}-labels-idx1-ubyte").write_bytes(idx(np.uint8([0, 1])))
    with contextlib.suppress(ValueError):
        assert len(pictures.read(place)[0]["train"][0]) == 2
