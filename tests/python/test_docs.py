"""The manual's code runs, and the gallery of masks shows what it says."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

image = pytest.importorskip("matplotlib.image")

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
draw_masks = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts" / "draw_masks.py")))


def document_of(position):
    return (position >= 8) + (position >= 22)


# Each takes a query's position, a key's, and the page's variables.
GALLERY = {
    "sliding_window": lambda i, j, page: 0 <= i - j <= 7,
    "global_plus_window": lambda i, j, page: j <= i and (j < 3 or i - j <= 7),
    "document": lambda i, j, page: document_of(i) == document_of(j),
    "causal_document": lambda i, j, page: j <= i and document_of(i) == document_of(j),
    "prefix_lm": lambda i, j, page: j <= i or j < 12,
    "shared_question": lambda i, j, page: j <= i and (j < 8 or i // 8 == j // 8),
    "blockwise_causal": lambda i, j, page: j <= i and (i >= 22 or document_of(i) == document_of(j)),
    "random_eviction": lambda i, j, page: 0 <= i - j < int(page["lifetime"][j]),
    "block_sparse": lambda i, j, page: bool(page["keep"][0, 0, i // 4, j // 4]),
}


@pytest.fixture(scope="module")
def page():
    return draw_masks.run_page(draw_masks.PAGE)


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_the_code_of_a_page_runs(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILEWISE_CACHE_DIR", str(tmp_path))
    draw_masks.run_page(path)


def test_blocks_share_variables_and_a_failure_names_its_line(tmp_path):
    path = tmp_path / "page.md"
    path.write_text("```python\nx = 0\n```\n```sh\nmake\n```\n```python\n1 / x\n```\n")
    with pytest.raises(ZeroDivisionError) as failure:
        draw_masks.run_page(path)
    assert failure.traceback[-1].lineno + 1 == 8


def test_every_picture_is_known_and_drawn():
    assert set(draw_masks.pictures()) == {*GALLERY, "plan"}
    assert all(path.exists() for path in draw_masks.pictures().values())


@pytest.mark.parametrize("name", GALLERY)
def test_a_gallery_mask_is_what_its_text_says(page, name):
    length = page["S"]
    expected = [[GALLERY[name](i, j, page) for j in range(length)] for i in range(length)]
    assert page[name].to_dense(1, 1, length, length)[0, 0].tolist() == expected


@pytest.mark.parametrize("name", GALLERY)
def test_a_gallery_picture_is_current(page, name):
    stored = (torch.from_numpy(image.imread(draw_masks.pictures()[name]))[..., :3] * 255).round()
    assert stored.equal(draw_masks.pixels(page[name], page["S"]).float()), "run scripts/draw_masks.py"
