from tests.store.conftest import clock, history  # noqa: F401 (fixtures)
