"""Composite ops that tracing would inline into something else than eager runs."""

import pytest
import torch
from torch.nn import functional as F

from tests.codegen.contract import difference
from tests.comparing import check, same


@pytest.mark.parametrize(("p", "training"), [(0.5, False), (0.0, True)])
def test_dropout_with_nothing_to_drop_returns_its_argument(target, p, training):
    def function(x):
        doubled = x * 2
        F.dropout(doubled, p, training).add_(1)
        F.dropout(x, p, training).mul_(3)
        return doubled, F.dropout(x, p, training)

    compiled = target.compile(function, fullgraph=True)
    check(compiled, function, lambda step: (torch.randn(8, device=target.device),))
    x = torch.randn(8, device=target.device)
    assert compiled(x)[1] is x


def test_gradients_pass_through_the_repairs(target):
    def function(x, classes):
        return F.interpolate(F.dropout(x, 0.0).transpose(0, 2), 7) * F.one_hot(classes, 7)

    x = torch.randn(4, 3, 2, device=target.device, requires_grad=True)
    classes = torch.tensor([6, 0, 2], device=target.device)
    runs = [f(x, classes) for f in (target.compile(function, fullgraph=True), function)]
    same(*[(y, torch.autograd.grad(y.square().sum(), x)) for y in runs])


def test_one_hot_checks_its_classes_in_the_kernel_that_reads_it(kernel_target):
    def function(classes, x):
        return F.one_hot(classes.T, x.shape[-1]) * x

    with torch.device(kernel_target.device):
        inputs = torch.randint(5, (3, 4)), torch.randn(5)
    report = kernel_target.explain(function, dynamic=True, fullgraph=True)(*inputs)
    assert len(report.kernels) == 1 and not report.library_calls
    same(kernel_target.compile(function)(*inputs), function(*inputs))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("interpret", [False, True])
def test_an_image_of_bytes_is_resized_to_eagers_bytes(mode, layout, interpret):
    def function(image):
        return F.interpolate(image, (9, 11), mode=mode) + 1, F.interpolate(image, scale_factor=0.6, mode=mode)

    image = torch.randint(256, (2, 3, 7, 8), dtype=torch.uint8).contiguous(memory_format=layout)  # for the CPU alone
    compiled = torch.compile(function, backend="fxpasses", options={"interpret": interpret}, fullgraph=True)
    assert difference(compiled(image), function(image)) is None


@pytest.mark.parametrize("channels", [3, 16])
def test_resizing_keeps_channels_last(target, channels):
    def function(image, volume):
        images = [F.interpolate(image, 5, mode=mode) for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")]
        volumes = [F.interpolate(volume, 5, mode=mode) for mode in ("nearest", "nearest-exact", "trilinear")]
        return *images, *volumes, F.interpolate(image, 2, mode="bilinear", antialias=True)

    inputs = [torch.randn(*size, channels, device=target.device).movedim(-1, 1) for size in [(2, 3, 4), (2, 2, 3, 4)]]
    actual, expected = target.compile(function, fullgraph=True)(*inputs), function(*inputs)
    assert [x.stride() for x in actual] == [x.stride() for x in expected]
    torch.testing.assert_close(actual, expected)


def test_singular_values_alone_are_eagers_bit_for_bit(target):
    x = torch.randn(8, 20, 20, device=target.device)
    assert target.compile(lambda x: torch.linalg.cond(x), fullgraph=True)(x).equal(torch.linalg.cond(x))
