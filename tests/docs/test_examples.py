"""The pages check what the examples print. These check the values that vary between runs."""

import re

from tests.docs.pages import ROOT


def run_example(project, example):
    result = project.run_python(ROOT / "examples" / example)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_each_overflow_policy_accounts_for_the_whole_burst(project):
    rows = [line.split() for line in run_example(project, "overflow_policies.py").splitlines()[1:]]
    assert [row[0] for row in rows] == ["block", "shed", "reject"]
    for policy, _, _, *counts in rows:
        accepted, rejected, lost, handled = (int(count.replace(",", "")) for count in counts)
        assert accepted + rejected + lost == 10_000
        assert handled == accepted >= 100
        assert (lost > 0, rejected > 0) == (policy == "shed", policy == "reject")


def test_poison_job_backs_off(project):
    first, second = map(float, re.findall(r"came (\S+) s", run_example(project, "poison_job.py")))
    assert first >= 0.5
    assert second >= 1
