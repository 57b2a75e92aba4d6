"""What all arms of a run share."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Settings:
    steps: int = 600
    hidden: int = 256
    seed: int = 0
    batch: int = 32
    window: int = 48  # characters in a training sequence
    learning_rate: float = 0.01  # Adam's at the start; it falls along a cosine to a tenth
    clip_norm: float = 1.0
