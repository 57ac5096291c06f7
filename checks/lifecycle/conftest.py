import contextlib
import subprocess
from pathlib import Path

import pytest

from checks.lifecycle.scene import Scene


@pytest.fixture(scope="session")
def shim(tmp_path_factory):
    library = tmp_path_factory.mktemp("shim") / "stall.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("stall.c")], check=True)
    return library


class Stage:
    """Sets one scene at a time, each from nothing."""

    def __init__(self, folder, stack, shim):
        self.folder, self.stack, self.shim, self.takes = folder, stack, shim, 0

    def __call__(self, adapter, **options):
        self.stack.close()
        self.takes += 1
        (folder := self.folder / str(self.takes)).mkdir()
        return Scene(folder, self.stack, self.shim, adapter, **options)


@pytest.fixture
def stage(tmp_path, shim):
    with contextlib.ExitStack() as stack:
        yield Stage(tmp_path, stack, shim)
