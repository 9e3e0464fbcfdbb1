import pytest
from matplotlib.backends.backend_agg import RendererAgg

from fedsim.core.figures import class_legend, panels


@pytest.mark.parametrize("text", ["US$ 5% or US$ 10%", r"$x^2$ and \$ and \\$"])
def test_text_is_drawn_as_it_was_written(text, tmp_path, monkeypatch):
    drawn = set()

    def note(self, gc, x, y, s, prop, angle, ismath=False, mtext=None):
        drawn.add((s, ismath))

    monkeypatch.setattr(RendererAgg, "draw_text", note)
    with panels(tmp_path / "p.png", f"title {text}", 1, 1) as grid:
        grid[0, 0].set(xlabel=f"column {text}", xticks=[0], xticklabels=[f"tick {text}"])
        class_legend(grid[0, 0].figure, [f"_class {text}", "other"])
    assert {(f"{part} {text}", False) for part in ("title", "column", "tick", "_class")} <= drawn
