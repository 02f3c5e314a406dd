"""Marking some of a test's parameters as slow. A whole test takes `@pytest.mark.slow`."""

import pytest


def slow(*values):
    """One case of `parametrize`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_except(cases, *quick):
    """Of cases that have ids, marks all but those whose id is given."""
    cases = list(cases)
    assert set(quick) <= {case.id for case in cases}
    return [
        case
        if case.id in quick
        else pytest.param(*case.values, id=case.id, marks=[*case.marks, pytest.mark.slow])
        for case in cases
    ]


def needing(name, *values):
    """One case of `parametrize`, which needs what `system_packages.py` calls `name`."""
    return pytest.param(*values, marks=pytest.mark.system(name))
