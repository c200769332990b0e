"""Files for the topology tests."""

import pytest


@pytest.fixture
def saved(tmp_path):
    """Save text or bytes; return the path. The name has no suffix, since content decides the format."""

    def save(content, name="pod"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save
