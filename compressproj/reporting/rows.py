"""The parts of a report, which are plain JSON. `docs/formats.md` lists their keys."""

from typing import Any

Row = dict[str, Any]  # what is known of a matrix, a layer or a whole model
Arm = Row  # a whole model, with a row for each of its `layers`
