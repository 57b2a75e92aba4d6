import importlib.util
import os
from pathlib import Path

import pytest

from tests.helpers import python


@pytest.mark.skipif(
    not os.environ.get("CI") and not importlib.util.find_spec("tensorflow_model_optimization"),
    reason="it needs the extra 'tfmot'",
)
@pytest.mark.slow
def test_with_tfmot():
    result = python(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).with_name("with_tfmot.py")
    )
    assert result.returncode == 0, result.stdout
