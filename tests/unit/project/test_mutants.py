import pytest

from benchmarks.mutants import MUTANTS


@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda mutant: mutant.name)
def test_each_mutant_still_finds_its_guard(mutant, tmp_path):
    mutant.write_to(tmp_path)
    mutated = (tmp_path / "sacctl" / mutant.file).read_text()
    assert mutant.new in mutated and compile(mutated, mutant.file, "exec")
