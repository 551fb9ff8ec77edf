"""The fixtures of the end-to-end tests."""

import shutil

import pytest

from tests.commands import Project


@pytest.fixture
def project(tmp_path, tiny):
    with Project(tmp_path, tiny()) as project:
        yield project


@pytest.fixture(scope="session")
def whole(tmp_path_factory, tiny):
    """The folder of a run that nothing interrupted, trained by a fresh interpreter. Tests only read it."""
    with Project(tmp_path_factory.mktemp("whole"), tiny()) as project:
        project.l2t("train", "base.yaml", fresh=True)
    return project.run


@pytest.fixture
def finished(project, whole):
    """A project with its own copy of that run."""
    shutil.copytree(whole, project.run)
    return project
