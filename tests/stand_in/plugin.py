"""Without a GPU, pytest runs the tests that are marked `gpu` on the stand-in.

The stand-in lasts for its process. So if other tests were chosen too, a second pytest runs these meanwhile, and its
reports are shown as this one's.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from tests.stand_in import driver

REPORTS = "GKD_STAND_IN_REPORTS"
"""Names the file that the second pytest reports to."""


def pytest_configure(config):
    config.addinivalue_line("markers", "real_kernels: a gpu test that the stand-in cannot run")
    config.addinivalue_line("markers", "stand_in: a gpu test that only the stand-in can run")
    if REPORTS in os.environ:
        config.pluginmanager.register(Reporter(config, os.environ[REPORTS]))


def _why_not(item):
    if torch.cuda.is_available():
        return "needs the stand-in, not a real GPU" if item.get_closest_marker("stand_in") else None
    if item.get_closest_marker("real_kernels"):
        return "needs a real GPU"
    return None if torch.backends.cuda.is_built() else "the stand-in GPU needs a CUDA build of torch"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    marked, runnable = [item for item in items if item.get_closest_marker("gpu")], []
    for item in marked:
        if reason := _why_not(item):
            item.add_marker(pytest.mark.skip(reason=reason))
        else:
            runnable.append(item)
    if not runnable or torch.cuda.is_available() or config.option.collectonly:
        return
    if len(marked) == len(items):
        driver.install()
    else:
        items.sort(key=runnable.__contains__)
        config.pluginmanager.register(Delegate(config, runnable))


class Reporter:
    def __init__(self, config, path):
        self.config, self.path = config, Path(path)

    def pytest_runtest_logreport(self, report):
        plain = self.config.hook.pytest_report_to_serializable(config=self.config, report=report)
        with self.path.open("a") as file:
            print(json.dumps(plain), file=file)


class Delegate:
    def __init__(self, config, items):
        self.config, self.names = config, [item.nodeid for item in items]
        self.folder = tempfile.TemporaryDirectory()
        self.reports, self.output = (Path(self.folder.name, name) for name in ("reports", "output"))
        self.reports.touch()
        line = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", f"--basetemp={self.folder.name}/tmp"]
        environment = {**os.environ, REPORTS: str(self.reports), "OMP_NUM_THREADS": "1"}
        with self.output.open("w") as output:
            self.child = subprocess.Popen(
                [*line, *self.names], cwd=config.rootpath, env=environment, stdout=output, stderr=output
            )

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item):
        if item.nodeid not in self.names:
            return None
        self.child.wait()
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in self._reports_of(item):
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _reports_of(self, item):
        lines = [
            line for line in map(json.loads, self.reports.read_text().splitlines()) if line["nodeid"] == item.nodeid
        ]
        reports = [self.config.hook.pytest_report_from_serializable(config=self.config, data=line) for line in lines]
        for report in reports:
            if isinstance(report.longrepr, list):  # The place and reason of a skip, which JSON has made a list.
                report.longrepr = tuple(report.longrepr)
        if reports and reports[-1].when == "teardown":
            return reports
        why = f"The stand-in's process ended before this test did:\n{self.output.read_text()[-4000:]}"
        return [pytest.TestReport(item.nodeid, item.location, {}, "failed", why, "call")]

    def pytest_unconfigure(self):
        self.child.kill()
        self.child.wait()
        self.folder.cleanup()
