"""The former names, until their callers have moved to `equivalence` and `isolation`."""

from compressproj.models.equivalence import Answer, check_copy, check_runs
from compressproj.models.isolation import Assignments as Values
from compressproj.models.isolation import isolated as without_effect
from compressproj.models.isolation import preserved as seeds_kept
from compressproj.models.isolation import run
from compressproj.models.recording import one_line

__all__ = ["Answer", "Values", "check_copy", "check_runs", "one_line", "run"]
__all__ += ["seeds_kept", "without_effect"]
