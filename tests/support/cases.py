"""Parametrisations that take fewer cases than the full product of their values."""

import itertools

import pytest


def each_value(**values):
    """Every value of each parameter at least once. The shorter lists repeat."""
    count = max(map(len, values.values()))
    cases = [[each[index % len(each)] for each in values.values()] for index in range(count)]
    return pytest.mark.parametrize(list(values), cases, ids=str)


def each_pair(**values):
    """Every pair of values of any two parameters at least once."""
    lists = list(values.values())
    candidates = list(itertools.product(*(range(len(each)) for each in lists)))
    missing, cases = set().union(*map(_pairs_in, candidates)), []
    while missing:
        best = max(candidates, key=lambda indices: len(_pairs_in(indices) & missing))
        missing -= _pairs_in(best)
        cases.append([each[index] for each, index in zip(lists, best, strict=True)])
    return pytest.mark.parametrize(list(values), cases, ids=str)


def _pairs_in(indices):
    return set(itertools.combinations(enumerate(indices), 2))
