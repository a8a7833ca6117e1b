"""The colours of a diagram. Every colour of text can be read on every fill."""

INK, GREY, BLUE, RED, PURPLE = "#1f2933", "#424c59", "#1d4a85", "#8f1219", "#5b2a9d"  # of text

LINE_GREY, LINE_BLUE, LINE_ORANGE, LINE_RED = "#5f6b7a", "#3b73b9", "#c2570c", "#b4232c"

WHITE, PALE_BLUE, PALE_ORANGE, PALE_GREY = "#ffffff", "#e9f1fb", "#ffe9d2", "#eef0f3"
