"""The JSON report. It is written again after each step, so a hang or a kill loses only the rest."""

import json
import time
from pathlib import Path

from unknowns import UNKNOWNS

VERSION = 1


class Report:
    """A pytest plugin."""

    def __init__(self, path: Path):
        self.path = path
        self.machine = {}
        self.left_running = []
        self._tests = {}
        self._answers = {}
        self._began = time.monotonic()
        self._is_complete = False

    def record(self, test, figures):
        self._tests[test].setdefault("figures", {}).update(figures)

    def answer(self, key, value):
        assert key in UNKNOWNS
        self._answers[key] = value

    def pytest_runtest_logstart(self, nodeid):
        self._tests[nodeid] = {"name": nodeid, "outcome": "unfinished", "seconds": 0}
        self._write()

    def pytest_runtest_logreport(self, report):
        test = self._tests[report.nodeid]
        test["seconds"] = round(test["seconds"] + report.duration, 2)
        if test["outcome"] == "failed":
            return
        if report.skipped:
            test.update(outcome="skipped", reason=report.longrepr[2].removeprefix("Skipped: "))
        elif report.failed:
            test.update(outcome="failed", reason=report.longreprtext, stderr=report.capstderr)
        elif report.when == "call":
            test["outcome"] = "passed"
            if report.capstderr:
                test["stderr"] = report.capstderr

    def pytest_sessionfinish(self, exitstatus):
        self._is_complete = exitstatus in (0, 1)
        self._write()

    def pytest_terminal_summary(self, terminalreporter):
        for process in self.left_running:
            terminalreporter.line(f"left running, since it may have work under MPS: {process}")
        terminalreporter.line(f"report: {self.path}")

    def _unknown(self, key):
        question, source = UNKNOWNS[key]
        if key in self._answers:
            return {"question": question, "answer": self._answers[key]}
        if not source.startswith("test_"):
            return {"question": question, "unanswered": source}
        test = next((test for name, test in self._tests.items() if source in name), None)
        if test is not None and test["outcome"] == "skipped":
            return {"question": question, "unanswered": test["reason"]}
        return {"question": question, "unanswered": f"{source} did not run to its end"}

    def _write(self):
        document = {
            "version": VERSION,
            "complete": self._is_complete,
            "seconds": round(time.monotonic() - self._began, 1),
            "machine": self.machine,
            "unknowns": {key: self._unknown(key) for key in UNKNOWNS},
            "tests": list(self._tests.values()),
            "left_running": self.left_running,
        }
        draft = self.path.with_name(self.path.name + ".new")
        draft.write_text(json.dumps(document, indent=1) + "\n")
        draft.replace(self.path)
