import pytest


@pytest.fixture
def result(tmp_path):
    return tmp_path / "result"
