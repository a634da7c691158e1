"""A pytest plugin that keeps only the tests which use Django's database."""

DATABASE_FIXTURES = {"db", "transactional_db", "live_server"}


def pytest_collection_modifyitems(items):
    items[:] = [
        item
        for item in items
        if item.get_closest_marker("django_db") or DATABASE_FIXTURES & set(item.fixturenames)
    ]
