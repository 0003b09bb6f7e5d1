"""The manual's page on PyTorch. tests/python/test_manual.py runs the others."""

from test_manual import run_page


def test_what_the_page_shows_works(tmp_path, monkeypatch, cache_dir):
    run_page("pytorch.md", tmp_path, monkeypatch)
