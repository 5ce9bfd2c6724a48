from tests.support.latch import latch  # noqa: F401
from tests.support.scripts import shop  # noqa: F401
