"""Text keeps to its box in a viewer whose fonts are wider than those that Graphviz measured."""

import pytest

from fxpasses.compiler.report import Report
from fxpasses.viz import render
from tests.viz.samples import compiled, decoder, everything, hostile, towers

pytestmark = pytest.mark.slow

# A page's or a picture's faults, as sentences. Without DejaVu, which CI installs, the test is only a weaker one.
FAULTS = """
const texts = [...document.querySelectorAll("svg text")];
for (const text of texts) {
  const code = text.getAttribute("font-family").includes("monospace");
  text.style.fontFamily = code ? "'DejaVu Sans Mono', monospace" : "Verdana, 'DejaVu Sans', sans-serif";
}
const faults = [];
const shown = texts.map((text) => [text, text.getBBox()]).filter(([, box]) => box.width);
shown.forEach(([text, a], index) => {
  const shape = text.parentNode.matches(".edge") ? text.closest(".graph") : text.parentNode;
  const outline = shape.querySelector(":scope > path, :scope > polygon, :scope > ellipse");
  for (const x of [a.x, a.x + a.width]) for (const y of [a.y, a.y + a.height]) {
    const corner = Object.assign(text.ownerSVGElement.createSVGPoint(), { x, y });
    if (!outline.isPointInFill(corner)) faults.push(`${text.textContent} leaves its box`);
  }
  for (const [other, b] of shown.slice(0, index)) {
    const across = Math.min(a.x + a.width, b.x + b.width) - Math.max(a.x, b.x);
    const down = Math.min(a.y + a.height, b.y + b.height) - Math.max(a.y, b.y);
    if (across > 0 && down > 0.5) faults.push(`${text.textContent} overlaps ${other.textContent}`);
  }
});
return shown.length ? faults : ["no text"];
"""

DIAGRAMS = {
    "kernels.svg": (everything(16), "kernels"),
    "partitions.svg": (everything(3), "partitions"),
    "ops.svg": (decoder(3), "ops"),
    "training.svg": (Report((compiled(decoder(1), "forward"), compiled(towers(3), "backward"))), "partitions"),
    "wide_letters.svg": (hostile("WM@%mw_" * 12), "kernels"),
    "narrow_letters.svg": (hostile("trif.jl " * 12), "kernels"),
    "odd_letters.svg": (hostile(), "kernels"),
    "page.html": (everything(3), "kernels"),
}


@pytest.mark.parametrize("name", DIAGRAMS)
def test_text_stays_in_its_box_and_off_other_text(each_graphviz, browser, tmp_path, name):
    x, detail = DIAGRAMS[name]
    browser.get(render(x, tmp_path / name, detail=detail).as_uri())
    assert browser.execute_script(FAULTS) == []


def test_the_readmes_picture_does_too(browser, request):
    browser.get((request.config.rootpath / "docs/images/plan.svg").as_uri())
    assert browser.execute_script(FAULTS) == []
