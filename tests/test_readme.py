from conftest import ROOT


def test_readme_example_matches_compiled_source():
    assert (ROOT / "docs/example/main.cc").read_text() in (ROOT / "README.md").read_text()


def test_documented_eviction_policy_matches_tested_source():
    policy = (ROOT / "docs/example/largest_first.h").read_text().removeprefix("#pragma once\n\n")
    assert policy in (ROOT / "docs/architecture.md").read_text()
