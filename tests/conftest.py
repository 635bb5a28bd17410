"""Selects the tests of a run."""

import os


def pytest_collection_modifyitems(config, items):
    """Tests marked `full` run only with WEFT_TEST_FULL set."""
    if "WEFT_TEST_FULL" not in os.environ:
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]
