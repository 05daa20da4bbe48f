"""Counts the cases of a run of CTest, whose own summary takes a skipped test as passed and a batch as one.

Usage: count_tests.py BUILD
"""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree


class Outcome(NamedTuple):
    verdict: str
    reason: str = ""


PASSED = Outcome("passed")
FAILED = Outcome("failed")


def of_test(test: ElementTree.Element) -> Outcome:
    if test.get("status") == "run":
        return PASSED
    if test.get("status") == "disabled":
        return Outcome("skipped", f"{test.get('name')} is disabled")
    if any(skip.get("message", "").startswith("SKIP_") for skip in test.iter("skipped")):
        reason = re.search(r": Skipped\n(.+)", test.findtext("system-out", ""))
        return Outcome("skipped", reason[1] if reason else f"{test.get('name')} gave no reason")
    return FAILED


def of_case(case: ElementTree.Element) -> Outcome:
    if case.find("failure") is not None:
        return FAILED
    if case.get("result") == "completed":
        return PASSED
    # GoogleTest puts the reason on the line after the place.
    reason = case.findtext("skipped", "").partition("\n")[2].strip()
    return Outcome("skipped", reason or f"{case.get('classname')} gave no reason")


def outcomes(build: Path) -> Iterator[Outcome]:
    for test in ElementTree.parse(build / "test-results.xml").iter("testcase"):
        whole = of_test(test)
        report = build / "batches" / f"{test.get('name')}.xml"
        cases = list(map(of_case, ElementTree.parse(report).iter("testcase"))) if report.exists() else []
        yield from cases
        # A process may also fail before its first case, or after its last.
        if not cases or (whole == FAILED and FAILED not in cases):
            yield whole


def main() -> None:
    found = list(outcomes(Path(sys.argv[1])))
    reasons = Counter(reason for verdict, reason in found if verdict == "skipped")
    if reasons:
        print("Reasons for skipping:")
    for reason, count in reasons.most_common():
        print(f"{count:7}  {reason}")
    verdicts = Counter(verdict for verdict, _ in found)
    print(", ".join(f"{verdicts[verdict]} {verdict}" for verdict in ("passed", "failed", "skipped")))


if __name__ == "__main__":
    main()
