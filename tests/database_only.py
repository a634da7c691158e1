"""A pytest plugin that keeps the tests which are worth running on a second database."""

# These bring a real scheduler, whose mirror has queries that no everyday test makes.
MIRRORED = ("nomad", "kubernetes")
# These are slow, and their subject is SQL.
SUMS = ("usage",)


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if _uses_database(item) and not _is_a_long_walk(item)]


def _uses_database(item):
    fixtures = {"db", "transactional_db"} & set(item.fixturenames)
    return item.get_closest_marker("django_db") or fixtures


def _is_a_long_walk(item):
    """Such as every route as every role, further seeds, or every form in a browser."""
    return item.get_closest_marker("system") and item.path.parent.name not in MIRRORED + SUMS
