import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import agnoload as al
from agnoload.kernels.forms import form
from agnoload.kernels.narrowing import narrow_integers
from tests.support import numbered, run_script


def best_fit(sizes, capacity):
    rooms, chosen = [], []
    for size in sizes:
        fitting = [(room, at) for at, room in enumerate(rooms) if room >= size]
        at = min(fitting)[1] if fitting else len(rooms)
        rooms += [capacity] * (not fitting)
        rooms[at] -= size
        chosen.append(at)
    return chosen


@given(st.lists(st.integers(1, 12), min_size=1, max_size=60))
def test_best_fit_matches_plain_python(kernels, sizes):
    assert form(0).best_fit(np.array(sizes), 12).tolist() == best_fit(sizes, 12)


@pytest.mark.parametrize(("wide", "narrow"), [("int64", "int32"), ("uint64", "uint32")])
@given(data=st.data())
def test_narrowing_keeps_every_value_or_gives_up(kernels, wide, narrow, data):
    outer, inner = np.iinfo(wide), np.iinfo(narrow)
    near = st.integers(max(inner.min - 1, outer.min), inner.max + 1)
    edges = st.sampled_from([outer.min, outer.max, inner.min, inner.max, inner.max + 1])
    values = data.draw(st.lists(near | edges, max_size=5))
    found = narrow_integers(np.array(values, wide))
    if all(inner.min <= value <= inner.max for value in values):
        assert (found.dtype, found.tolist()) == (narrow, values)
    else:
        assert found is None


def test_an_unknown_form_is_refused(monkeypatch):
    monkeypatch.setenv("AGNOLOAD_KERNELS", "cuda")
    with pytest.raises(ValueError, match="AGNOLOAD_KERNELS is 'cuda'"):
        list(al.DataLoader(numbered(3)))


def test_heavy_modules_load_only_when_they_are_needed(monkeypatch):
    monkeypatch.delenv("AGNOLOAD_KERNELS", raising=False)
    run_script("""
        import sys
        import numpy as np
        import agnoload as al

        assert not {"jax", "torch", "numba", "pandas"} & set(sys.modules)
        data = al.ArrayDataset(np.zeros((1000, 4096), "f4"))
        list(al.DataLoader(data, 100, shuffle=True))
        assert not {"jax", "torch", "numba"} & set(sys.modules)
        for batch in al.DataLoader(data, 100, shuffle=True).repeat(10):
            pass
        assert "numba" in sys.modules
    """)


def test_large_work_runs_without_numba_and_torch_says_what_to_install(monkeypatch):
    monkeypatch.delenv("AGNOLOAD_KERNELS", raising=False)
    done = run_script("""
        import sys
        sys.modules["numba"] = sys.modules["torch"] = None
        import numpy as np
        import agnoload as al

        data = al.ArrayDataset(np.ones((1000, 4096), "f4"))
        assert all(x.all() for (x,) in al.DataLoader(data, 100, shuffle=True).repeat(10))
        assert sorted(map(len, al.random_split(data, [0.1, 0.9]))) == [100, 900]
        assert len(list(al.RandomSampler(data))) == 1000
        try:
            al.DataLoader(data, backend="torch")
        except ImportError as error:
            print(error)
    """)
    assert "pip install torch" in done.stdout
