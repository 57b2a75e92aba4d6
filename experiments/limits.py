"""The most that a run takes from outside. `docs/limits.md` lists them."""

CONFIG_BYTES = 1_000_000
TRIALS = 10_000  # arms times seeds
TEXT_BYTES = 2_000_000_000  # a file
VOCABULARY = 1_000_000
SENTENCE_WORDS = 1_000
IMAGE_BYTES = 8_000_000_000  # a set, decoded
EXAMPLE_BYTES = 8_000_000_000  # a file of arrays for shrink, unpacked
HIDDEN = 16_384
LAYERS = 64
BATCH = 65_536
WINDOW = 65_536
STEPS = 2**31 - 1
WEIGHTS = 2_000_000_000  # of a built-in model, dense
OUTPUTS = 2**32  # logits or states of a batch
