"""The colours of a diagram. Every colour of text can be read on every fill."""

INK, GREY, BLUE, RED, PURPLE = "#1f2933", "#424c59", "#1d4a85", "#8f1219", "#5b2a9d"  # of text

LINE_GREY, LINE_BLUE, LINE_ORANGE, LINE_RED = "#5f6b7a", "#3b73b9", "#c2570c", "#b4232c"

WHITE, PALE_BLUE, PALE_ORANGE, PALE_GREY = "#ffffff", "#e9f1fb", "#ffe9d2", "#eef0f3"

# The least share of a call's time that gets each shade. Each is darker than the last, so that they also print in grey.
SHADES = {0.0: "#fffdf2", 0.02: "#fff4c2", 0.05: "#ffe08f", 0.1: "#fdc378", 0.25: "#faab8e"}


def shade(share: float) -> str:
    return SHADES[max((least for least in SHADES if least <= share), default=0.0)]
