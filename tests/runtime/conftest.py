import pytest

from pytile.runtime import compilers


@pytest.fixture
def forget():
    """Empties the in-process memos, as a new process would find them."""

    def forget():
        for memo in (compilers._find_compiler, compilers._compile):
            memo.cache_clear()

    forget()
    yield forget
    forget()


@pytest.fixture
def cold_cache(tmp_path, monkeypatch, forget):
    directory = tmp_path / "cache"
    monkeypatch.setenv("PYTILE_CACHE_DIR", str(directory))
    monkeypatch.delenv("PYTILE_CACHE_LIMIT_MB", raising=False)
    monkeypatch.delenv("PYTILE_COMPILER", raising=False)
    return directory
