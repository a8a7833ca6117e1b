"""The HTML page, driven in headless Chromium."""

import re

import pytest

from fxpasses.viz import render
from fxpasses.viz.palette import shade
from tests.viz.samples import HOSTILE, NORM, PRODUCT, compiled, decoder, everything, hostile, needs_graphviz, tangle

pytestmark = [needs_graphviz, pytest.mark.slow]

webdriver = pytest.importorskip("selenium.webdriver", reason="needs selenium to drive a browser")


@pytest.fixture
def show(browser, tmp_path):
    yield lambda x, **keywords: browser.get(render(x, tmp_path / "plan.html", **keywords).as_uri())
    assert browser.get_log("browser") == []  # a script error, or an attempt to load anything, would be here


def find(browser, selector):
    return browser.find_element("css selector", selector)


def drawn(browser, selector):
    return find(browser, f"#canvas > :not([hidden]) {selector}")


def click(browser, element):
    """With the mouse, on whatever lies on top."""
    webdriver.ActionChains(browser, duration=0).click(element).perform()


def panel(browser):
    return find(browser, "aside").text


def test_a_click_on_a_partition_shows_its_kernels_source_and_its_ops(browser, show):
    show(compiled(decoder(80)))
    assert "81 capturable partitions" in find(browser, "h1").text
    assert "Remove it from split_ops." in panel(browser)
    assert "@triton.jit" not in panel(browser)

    click(browser, drawn(browser, ".cluster.opens_g0p2 text"))
    assert panel(browser).startswith("partition_1\nAlso stands for 78 equal partitions")
    assert NORM.source.strip() in panel(browser) and PRODUCT.source.strip() in panel(browser)
    assert "aten::mm.default layers.1.qkv model.py:6: q = x @ w" in panel(browser)

    click(browser, drawn(browser, ".opens_g0p1"))
    assert "model.py:7: attention(q, cache, out)" in panel(browser) and "@triton.jit" not in panel(browser)
    click(browser, drawn(browser, ".opens_g0p0s2"))
    assert panel(browser).startswith("partition_0") and PRODUCT.source.strip() in panel(browser)
    find(browser, "#show-summary").click()
    assert panel(browser).startswith("Summary")


def test_a_profile_is_listed_longest_first_and_shades_every_level(browser, show):
    def colour(element, name):
        channels = re.findall(r"\d+", element.value_of_css_property(name))[:3]
        return "#" + bytes(map(int, channels)).hex()

    show(everything(16))
    assert "842.0 µs on the GPU and 149.0 µs on the host: the GPU is the limit" in panel(browser)
    rows = browser.find_elements("css selector", ".times tr")[1:]
    assert [row.text.split()[0] for row in rows] == ["down", "aten::mm", "cut:", "rms_norm"]
    assert rows[0].text.split() == "down 17 510.0 17.0 60.6% 2000 GB/s layers.*.mlp.down".split()
    assert [colour(row, "background-color") for row in rows] == [shade(us / 842) for us in (510, 170, 128, 34)]

    assert colour(drawn(browser, ".opens_g0p2s2 > path"), "fill") == shade(450 / 842)
    assert colour(drawn(browser, ".opens_g0p0s0 > path"), "fill") == shade(2 / 842) != shade(450 / 842)
    for detail in ("partitions", "ops"):
        find(browser, f"button[data-detail={detail}]").click()
        assert colour(drawn(browser, ".cluster.opens_g0p2 > path"), "fill") == shade(630 / 842)
        assert colour(drawn(browser, ".opens_g0p1 > polygon"), "fill") == shade(120 / 842)
        assert "Share of GPU time" in find(browser, "#canvas").text


def test_a_click_on_a_launch_shows_its_shapes_module_and_time(browser, show):
    show(everything(16))
    click(browser, drawn(browser, ".opens_g0p2s2"))
    assert find(browser, ".use.selected").text.splitlines() == [
        "bf16[s0, 2048] ×2, bf16[2048, 2048] → bf16[s0, 2048]",
        "layers.*.mlp.down",
        "GPU 450.0 µs · host 15.0 µs · 2000 GB/s, for 15 calls",
    ]
    assert PRODUCT.source.strip() in panel(browser) and "one recording for 1 to 8" in panel(browser)
    click(browser, drawn(browser, ".opens_g0p2s1"))
    assert "layers.*.attn.qkv" in find(browser, ".use.selected").text


def test_warnings_and_near_misses_are_there_in_full(browser, show):
    record = everything(1)
    show(record)
    assert all(warning.message in panel(browser) for warning in record.warnings)
    assert "fuse_norm 2 1" in panel(browser) and "mul_0: its result is used twice\nmodel.py:4" in panel(browser)
    click(browser, drawn(browser, ".cluster.opens_g0p2 text"))
    assert [warning.message in panel(browser) for warning in record.warnings] == [True, False]


def test_hostile_names_are_shown_as_text(browser, show):
    show(hostile())
    assert HOSTILE in panel(browser)
    assert HOSTILE in drawn(browser, ".opens_g0p1").get_attribute("textContent")
    click(browser, drawn(browser, ".cluster.opens_g0p0 text"))
    assert panel(browser).startswith(HOSTILE)
    assert f"# </pre></script>{HOSTILE}" in panel(browser)
    assert browser.execute_script("return [document.images.length, document.scripts.length, window.pwned]") == [
        0,
        1,
        None,
    ]


def test_dragging_pans_and_the_wheel_zooms(browser, show):
    def bounds():
        return browser.execute_script("return document.getElementById('canvas').getBoundingClientRect().toJSON()")

    show(compiled(decoder(2)))
    start = bounds()
    partition = drawn(browser, ".opens_g0p0s0")
    webdriver.ActionChains(browser, duration=0).drag_and_drop_by_offset(partition, 60, 40).perform()
    assert (bounds()["x"] - start["x"], bounds()["y"] - start["y"]) == pytest.approx((60, 40), abs=1)
    assert panel(browser).startswith("Summary")  # a drag is not a click

    origin = webdriver.common.actions.wheel_input.ScrollOrigin.from_element(partition)
    webdriver.ActionChains(browser).scroll_from_origin(origin, 0, -300).perform()
    browser.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")
    assert bounds()["width"] > 1.5 * start["width"]
    find(browser, "#fit").click()
    assert bounds()["height"] <= find(browser, "#viewport").size["height"] + 1


def test_buttons_switch_between_the_levels_that_are_quick_to_lay_out(browser, show):
    show(compiled(decoder(1)))
    assert "rms_norm" in find(browser, "#canvas").text
    find(browser, "button[data-detail=ops]").click()
    assert "empty" in find(browser, "#canvas").text and "rms_norm" not in find(browser, "#canvas").text

    show(tangle(2000))
    assert [button.text for button in browser.find_elements("css selector", "button[data-detail]")] == ["partitions"]
