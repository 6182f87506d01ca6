from tests.store.conftest import clock, history, time_zone  # noqa: F401 (fixtures)
