import functools
import os
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of reference numbers and real data that lies beside a maintainer's checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "vectors").is_dir():
        pytest.skip("the reference numbers and real data are not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny random model, which is built once for each set of arguments."""
    from tests.tiny import save_tiny_model

    @functools.cache
    def build(architecture="llama", **changes):
        return save_tiny_model(tmp_path_factory.mktemp(architecture), architecture, **changes)

    return build


@pytest.fixture(scope="session")
def _job():
    """DeepSpeed remembers the first process group that it meets, so the tests in this process share one."""
    from l2t import ranks

    with ExitStack() as stack:
        with mock.patch.dict(os.environ):
            stack.enter_context(ranks.job())
        yield


@pytest.fixture
def lone_rank(_job):
    """Makes this process a job of one rank, without telling the processes that other tests start."""
    with mock.patch.dict(os.environ, RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1"):
        yield
