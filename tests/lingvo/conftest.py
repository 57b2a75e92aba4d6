import os

import pytest
from absl import flags

try:
    from compressproj import lingvo as cpl
except ImportError as error:
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Lingvo does not import here: {error}")

from lingvo.core import cluster_factory, py_utils

flags.FLAGS.mark_as_parsed()
py_utils.SetEagerMode(True)
cpl.install()


@pytest.fixture(autouse=True)
def cluster():
    with cluster_factory.ForTestingWorker(), py_utils.VariableStore():
        yield
