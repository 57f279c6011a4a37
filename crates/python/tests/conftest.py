"""Selects the tests for TEST_DEVICE, and fails a skipped test under CI=true."""

import os
from collections.abc import Generator

import pytest

FOR_OTHER_DEVICE = "on_gpu" if os.environ.get("TEST_DEVICE", "cpu") == "cpu" else "on_cpu"


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "on_cpu: tests the CPU alone")
    config.addinivalue_line("markers", "on_gpu: runs with TEST_DEVICE=cuda")
    config.addinivalue_line("markers", "true_back_end: needs PyTorch 2.14 or later")
    config.option.reportchars += "s"


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(FOR_OTHER_DEVICE)])
    items[:] = [item for item in items if not item.get_closest_marker(FOR_OTHER_DEVICE)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome, report.longrepr = "failed", f"under CI=true every test must run: {report.longrepr}"
    return report
