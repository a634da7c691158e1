"""A pytest plugin that keeps only the tests which use Django's database, and no browser."""


def pytest_collection_modifyitems(items):
    items[:] = filter(_is_about_the_database, items)


def _is_about_the_database(item):
    fixtures = set(item.fixturenames)
    uses_it = item.get_closest_marker("django_db") or {"db", "transactional_db"} & fixtures
    return uses_it and "chromium" not in fixtures
