import pytest

from tests.cli.foreign import ForeignServer


@pytest.fixture
def foreign():
    with ForeignServer() as server:
        yield server
