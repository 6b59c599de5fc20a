import pytest

from tests.sharding.pool import Pool


@pytest.fixture(scope="session")
def _pool(tmp_path_factory):
    pool = Pool(tmp_path_factory)
    yield pool
    pool.stop()


@pytest.fixture
def on_ranks(_pool):
    """`on_ranks(count, function, *arguments)` calls `function(group, *arguments)` in that many processes."""
    return _pool.run
