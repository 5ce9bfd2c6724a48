import os
from contextlib import contextmanager

import pytest


@pytest.fixture
def use_release_0_1(project, release_0_1):
    """A context manager within which the project's processes import release 0.1."""

    @contextmanager
    def use_release():
        environment = project.environment
        search_path = [str(release_0_1), *filter(None, [environment.get("PYTHONPATH")])]
        project.environment = environment | {"PYTHONPATH": os.pathsep.join(search_path)}
        try:
            yield
        finally:
            project.environment = environment

    return use_release
