"""A pytest plugin that keeps the tests which are worth running on a second database."""

# The slow tests of these folders make queries that no everyday test makes.
WHOLE_FOLDERS = ("inventory", "kubernetes", "nomad", "usage")


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if _uses_database(item) and not _is_a_long_walk(item)]


def _uses_database(item):
    fixtures = {"db", "transactional_db"} & set(item.fixturenames)
    return item.get_closest_marker("django_db") or fixtures


def _is_a_long_walk(item):
    """Such as every route as every role, further seeds, or every form in a browser."""
    return item.get_closest_marker("system") and item.path.parent.name not in WHOLE_FOLDERS
