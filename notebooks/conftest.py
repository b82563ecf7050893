import pytest


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.name == "4_pretrained.ipynb":
            item.add_marker(pytest.mark.slow)
