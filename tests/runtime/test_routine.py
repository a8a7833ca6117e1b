"""The host routine can be read: in a traceback, and with no text of the user's in it."""

import gc
import linecache
import traceback

import pytest
import torch

FAILS = []


@torch.library.custom_op("routine::checked", mutates_args=())
def checked(x: torch.Tensor, text: str) -> torch.Tensor:
    if FAILS:
        raise KeyError(text)
    return x + 1


checked.register_fake(lambda x, text: torch.empty_like(x))


@pytest.mark.parametrize("warm_calls", [0, 3])
def test_a_traceback_shows_the_routines_line(target, warm_calls, monkeypatch):
    text = "')\nraise SystemExit  # "
    compiled = target.compile(lambda x: checked(x.sin(), text).cos(), ["routine::checked"])
    x = torch.ones(4, device=target.device)
    for _ in range(warm_calls):
        compiled(x)
    monkeypatch.setattr(f"{__name__}.FAILS", [True])
    with pytest.raises(KeyError) as caught:
        compiled(x)
    (frame,) = [frame for frame in traceback.extract_tb(caught.tb) if "fxpasses host routine" in frame.filename]
    assert caught.value.args == (text,) and "_routine_checked_default(" in frame.line
    assert "SystemExit" not in "".join(linecache.getlines(frame.filename))

    del caught, compiled
    torch.compiler.reset()
    gc.collect()
    assert frame.filename not in linecache.cache
