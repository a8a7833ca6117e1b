"""Numerical corner cases, through the whole backend and over repeated calls."""

import torch
import torch.nn.functional as F

from tests.comparing import EXACT, check, same
from tests.runtime.custom_ops import MIX, mix

NAN = float("nan")
INF = float("inf")
MATMUL = {"rtol": 1e-4, "atol": 5e-4}  # any float32 summation order passes, TF32 does not


def test_long_k_prime_with_strides_and_bias(target):
    """A prime K, sliced and transposed operands, alpha, beta and an activation all hold."""

    def fn(bias, a, b):
        return torch.addmm(bias, a, b, alpha=0.25, beta=-2).relu(), a @ b

    def make_args(step):
        a = torch.randn(5, 1040, device=target.device)[:, 3:1034]
        return torch.randn(3, device=target.device), a, torch.randn(3, 1031, device=target.device).t()

    check(target.compile(fn, fullgraph=True), fn, make_args, **MATMUL)
    target.assert_replayed()


def test_long_k_half_accumulates_in_float(target):
    """Partial sums far beyond the float16 range cancel to a finite float16 result."""

    def fn(a, b):
        return a @ b

    def make_args(step):
        a = torch.randint(64, 68, (4, 1024), device=target.device).half()
        b = torch.randint(64, 66, (1024, 4), device=target.device).half()
        b[512:] *= -1
        return a, b

    settings = torch.backends.cuda.matmul
    previous = settings.allow_fp16_reduced_precision_reduction
    settings.allow_fp16_reduced_precision_reduction = False
    try:
        assert fn(*make_args(0)).isfinite().all()
        check(target.compile(fn, fullgraph=True), fn, make_args, rtol=1e-3, atol=1)
    finally:
        settings.allow_fp16_reduced_precision_reduction = previous
    target.assert_replayed()


def test_negative_division_and_indexing(target):
    """Integer division and remainder follow Python's signs, and negative indices wrap."""

    def fn(a, b, table):
        truncated = torch.div(a, b, rounding_mode="trunc")
        return a // b, a % b, truncated, a.fmod(b), a // -4, table[a % -5] + 1, table[a // 6]

    def make_args(step):
        a = torch.randint(-20, 21, (24,), device=target.device)
        b = torch.tensor([-7, -2, -1, 2, 3, 5], device=target.device).repeat(4)
        return a, b, torch.randn(5, 2, device=target.device)

    check(target.compile(fn, fullgraph=True), fn, make_args)
    target.assert_replayed()


def test_nan_and_ties_in_extrema(target):
    """NaN wins in max, min, clamp and relu, and the first index wins a tie."""

    def fn(x, y):
        pointwise = x.clamp(-2, -1.5), x.relu(), torch.maximum(x, y), torch.minimum(y, x)
        return *pointwise, x.amax(1), x.amin(1), x.argmax(1), x.argmin(1)

    def make_args(step):
        x, y = (torch.randint(-3, 0, (4, 11), device=target.device).float() for _ in range(2))
        x[0, step + 1] = x[0, 9] = y[1, step] = NAN
        x[2] = -INF
        return x, y

    check(target.compile(fn, fullgraph=True), fn, make_args, **EXACT)
    target.assert_replayed()


def test_integer_widths(target):
    """uint8 wraps after every op, its sum does not, and int64 keeps all of its bits."""

    def fn(pixels, big):
        ramp = torch.arange(9, device=big.device) * 700_000_001
        narrow = (pixels * 3 + 100) // 2, (-pixels).float(), pixels - 200 > 60, pixels.sum()
        return *narrow, ramp + big, big // 3, big.amax()

    def make_args(step):
        pixels = torch.randint(0, 256, (19,), dtype=torch.uint8, device=target.device)
        return pixels, torch.randint(2**59, 2**60, (9,), device=target.device)

    check(target.compile(fn, fullgraph=True), fn, make_args)
    target.assert_replayed()


def test_in_place_write_reads_other_positions(target):
    """An in-place update reads the old values of elements that it also overwrites."""

    def fn(x, y):
        x.sub_(x.flip(0) * 0.5)
        y[3:] = y[:-3] + 1
        return x + y

    compiled = target.compile(fn, fullgraph=True)
    # Long enough to need more than one block.
    check(compiled, fn, lambda step: tuple(torch.randn(4100, device=target.device) for _ in range(2)))
    target.assert_replayed()


def test_masked_softmax_and_offset_variance(target):
    """Softmax handles -inf rows and huge logits; variance survives a large mean."""

    def softmaxes(x):
        return x.softmax(1), x.log_softmax(1), x.logsumexp(1)

    def make_logits(step):
        x = torch.randn(4, 13, device=target.device)
        x[0] = x[1, : step + 5] = -INF
        x[2] *= 1e6
        return (x,)

    def moments(x):
        return x.var(1), x.std(1, correction=0), F.layer_norm(x, (37,))

    def make_samples(step):
        return (torch.randn(3, 37, device=target.device) + 3000,)

    check(target.compile(softmaxes, fullgraph=True), softmaxes, make_logits)
    check(target.compile(moments, fullgraph=True), moments, make_samples, rtol=5e-3, atol=5e-3)
    target.assert_replayed()


@torch.library.custom_op("replayed::from_the_storage", mutates_args=())
def from_the_storage(x: torch.Tensor) -> torch.Tensor:
    assert x.untyped_storage().nbytes() == x.nbytes, "an op that copies its storage would copy the whole arena"
    return x.as_strided(x.shape, x.stride(), 0) + 1


from_the_storage.register_fake(torch.empty_like)


def test_a_library_call_sees_the_storage_that_eager_would_give_it(kernel_target):
    def fn(x):
        first, second = x.cumsum(0), x.cumsum(1)
        crossed = mix(x)
        third, fourth = (crossed + first).cumsum(0), (crossed + second).cumsum(1)
        return [from_the_storage(each) * 2 for each in (first, second, third, fourth)]

    check(kernel_target.compile(fn, MIX), fn, lambda step: (torch.randn(8, 8, device=kernel_target.device),))
    kernel_target.assert_replayed()


def test_gradients_through_global_pooling_of_a_channels_last_image(kernel_target):
    def fn(x):
        image = x.tanh()
        return (image * F.adaptive_avg_pool2d(image, 1).softmax(1)).sum()

    compiled = kernel_target.compile(fn)
    for _ in range(4):
        x = torch.randn(2, 4, 3, 3, device=kernel_target.device).contiguous(memory_format=torch.channels_last)
        same(*(torch.autograd.grad(f(x.requires_grad_()), x) for f in (compiled, fn)))
    kernel_target.assert_replayed()
