"""Every example in the README, the manual and the docstrings runs."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jaxdp

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(compile(block, page.name, "exec"), names)
    for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", text):
        assert (page.parent / target).exists(), target


def test_docstrings():
    pytest.importorskip("matplotlib")
    pytest.importorskip("gymnasium")
    results = [
        doctest.testmod(importlib.import_module(module.name), extraglobs={"jax": jax, "jnp": jnp, "jaxdp": jaxdp})
        for module in pkgutil.walk_packages(jaxdp.__path__, "jaxdp.")
    ]
    assert sum(result.attempted for result in results) > 30
    assert not any(result.failed for result in results)


def test_the_api_page_lists_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in jaxdp.__all__ if f"`{name}`" not in text] == []
