"""The registry of device backends, and what a backend may bring: a configuration, option defaults, its own device."""

import enum
import importlib
import os
import re
import sys
from dataclasses import dataclass, field

import pytest
import torch

import fxpasses
from fxpasses import devices
from fxpasses.devices import DeviceError, InterpreterBackend, backend_for
from tests.processes import ROOT, run_python

EXAMPLE = ROOT / "examples/toy_backend"


@pytest.fixture(autouse=True)
def _private_registry(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "_BACKENDS", dict(devices._BACKENDS))
    monkeypatch.setenv("FXPASSES_CACHE_DIR", str(tmp_path / "cache"))


def serving_the_cpu(**attributes):
    backend = InterpreterBackend()
    vars(backend).update(attributes)
    fxpasses.register_device("cpu", backend)
    return backend


def hits():
    torch.compiler.reset()
    before, x = fxpasses.stats().cache_hits, torch.randn(5)
    torch.testing.assert_close(torch.compile(lambda x: x.sin() + 1, backend="fxpasses")(x), x.sin() + 1)
    return fxpasses.stats().cache_hits > before


def test_a_device_with_no_backend_is_named_with_the_remedy():
    del devices._BACKENDS["meta"]
    with pytest.raises(DeviceError, match=r"device type 'meta'.*register_device\('meta'.*'fxpasses.devices'"):
        fxpasses.explain(lambda x: x + 1)(torch.ones(2, device="meta"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("xpu", InterpreterBackend), "an instance of a DeviceBackend"),
        ((torch.device("xpu"), InterpreterBackend()), "name of a device type"),
        (("xpu:0", InterpreterBackend()), "name of a device type"),
    ],
)
def test_a_wrong_registration_is_refused(arguments, message):
    with pytest.raises(TypeError, match=message):
        fxpasses.register_device(*arguments)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a package with one entry point, for the device type "xpu"."""

    def install(value):
        (tmp_path / "vendor-1.dist-info").mkdir()
        (tmp_path / "vendor-1.dist-info/METADATA").write_text("Name: vendor\nVersion: 1\n")
        (tmp_path / "vendor-1.dist-info/entry_points.txt").write_text(f"[fxpasses.devices]\nxpu = {value}\n")
        (tmp_path / "vendor.py").write_text(
            "import fxpasses\nclass Backend(fxpasses.DeviceBackend): ...\ninstance = Backend()\nnumber = 3\n"
        )
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    sys.modules.pop("vendor", None)


@pytest.mark.parametrize("value", ["vendor:Backend", "vendor:instance"])
def test_an_entry_point_is_loaded_once_its_device_is_used(install, value):
    install(value)
    backend_for(torch.device("cpu"))
    assert "vendor" not in sys.modules
    backend = backend_for(torch.device("xpu", 0))
    assert type(backend) is sys.modules["vendor"].Backend
    assert backend_for(torch.device("xpu", 1)) is backend


def test_a_call_outranks_an_entry_point(install):
    install("vendor:Backend")
    fxpasses.register_device("xpu", backend := InterpreterBackend())
    assert backend_for(torch.device("xpu")) is backend


@pytest.mark.parametrize(("value", "cause"), [("vendor:Absent", "AttributeError"), ("vendor:number", "gave 3")])
def test_a_broken_entry_point_is_named(install, value, cause):
    install(value)
    with pytest.raises(DeviceError, match=f"xpu = {value}.*{cause}"):
        backend_for(torch.device("xpu"))


def test_a_backends_option_defaults_give_way_to_the_users():
    def template(**options):
        explain = fxpasses.explain(lambda a, b: a @ b, options=options)
        return explain(torch.randn(4, 64), torch.randn(64, 4)).products[0].template

    serving_the_cpu(option_defaults={"templates": ["decompose_k"]})
    assert (template(), template(templates=["aten"])) == ("decompose_k", "aten")


def test_a_backends_heuristics_read_its_configuration_and_keep_the_cache():
    class Backend(InterpreterBackend):
        config = {"k_split": 3}

        def candidates(self, template, problem, target):
            return [self.config] if template == "decompose_k" else []

    def k_split_and_partitions_lowered():
        before = fxpasses.stats().partitions_lowered
        (product,) = fxpasses.explain(lambda a, b: a @ b)(torch.randn(4, 64), torch.randn(64, 4)).products
        return product.parameters["k_split"], fxpasses.stats().partitions_lowered - before

    fxpasses.register_device("cpu", Backend())
    assert [k_split_and_partitions_lowered() for _ in range(2)] == [(3, 1), (3, 0)]
    Backend.config["k_split"] = 2
    assert k_split_and_partitions_lowered() == (2, 1)


def test_autotuning_on_a_backend_that_cannot_time_is_refused():
    class Untimed(fxpasses.DeviceBackend):
        target = InterpreterBackend.target

    fxpasses.register_device("cpu", Untimed())
    with pytest.raises(fxpasses.OptionError, match="Untimed cannot time kernels"):
        fxpasses.explain(lambda x: x @ x, mode="max-autotune")(torch.ones(2, 2))


class Rounding(enum.Enum):
    NEAREST, DOWN = range(2)


@dataclass
class Config:
    rounding: Rounding = Rounding.NEAREST
    units: dict = field(default_factory=lambda: {"vector": {"a", "b"}, "types": [torch.float16]})
    hidden: int = field(default=0, repr=False)


@pytest.mark.parametrize(
    ("name", "value"),
    [("rounding", Rounding.DOWN), ("units", {"vector": {"a"}, "types": [torch.float16]}), ("hidden", 1)],
)
def test_a_dataclass_enters_the_key(name, value):
    config = serving_the_cpu(config=Config()).config
    assert [hits(), hits()] == [False, True]
    setattr(config, name, value)
    assert not hits()
    setattr(config, name, getattr(Config(), name))
    assert hits()


CONFIG_MODULE = """
import sys
from torch.utils._config_module import install_config_module

lanes = 4

class memory:
    banks = 2

install_config_module(sys.modules[__name__])
"""


def test_a_torch_config_module_enters_the_key(tmp_path, monkeypatch):
    (tmp_path / "vendor_config.py").write_text(CONFIG_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    config = serving_the_cpu(config=importlib.import_module("vendor_config")).config
    assert [hits(), hits()] == [False, True]
    for change in ({"lanes": 8}, {"memory.banks": 3}):
        with config.patch(change):
            assert not hits()
        assert hits()


def test_a_value_with_no_sound_key_is_named():
    serving_the_cpu(config=Config(units={"hook": object()}))
    with pytest.raises(DeviceError, match=r"InterpreterBackend.config.units.hook.*cannot enter a cache key"):
        fxpasses.explain(lambda x: x + 1)(torch.ones(2))


def test_a_kernel_compiled_late_is_keyed_by_the_configuration_that_it_read():
    backend, seen = serving_the_cpu(config=Config(hidden=10)), []

    def compile_kernel(source, variant, device):
        seen.append(backend.config.hidden)
        return source, variant

    backend.compile = compile_kernel
    compiled, x = torch.compile(lambda x: x.cos() * 3, backend="fxpasses"), torch.randn(9)
    compiled(x[:8])
    backend.config.hidden = 11
    compiled(x[1:])  # a misaligned input needs another binary
    backend.config.hidden = 10
    torch.compiler.reset()
    compiled(x[:8])
    compiled(x[1:])
    assert seen == [10, 11, 10]


def run_example(name):
    lines = run_python(EXAMPLE / "run.py", name).splitlines()
    runs = [re.fullmatch(rf"{name}:0 ToyConfig\(.*\): (\w+), (\d+) kernels compiled, (\d+) replays", x) for x in lines]
    assert all(int(run[3]) > 0 and (int(run[2]) == 0) == (run[1] == "hit") for run in runs), lines
    return [run[1] for run in runs]


BY_ENTRY_POINT = """
import sys, torch, fxpasses, run, toy_device

device = toy_device.install(sys.argv[1])
explain = fxpasses.explain(run.Model().to(device), options={"split_ops": ["example::rotate"]})
with torch.no_grad():
    report = explain(torch.ones(8, 16).to(device))
    assert report.graphs[0].device == report.plans[0].device == "npu:0", report.to_json()
    assert [partition.capturable for partition in report.plans[0].partitions] == [True, False, True]

    from fxpasses.devices import backend_for

    backend_for(device).config.lanes = 16
    assert explain(torch.ones(8, 16).to(device)).kernels != report.kernels

    x = torch.randn(4, 8)
    compiled = torch.compile(lambda x: (x + 1).sort()[0].exp(), backend="fxpasses")
    for _ in range(3):  # its recorder refuses the library call
        torch.testing.assert_close(compiled(x.to(device)).cpu(), (x + 1).sort()[0].exp())
print(type(backend_for(device)).__name__)
"""


@pytest.mark.slow
def test_the_example_hits_misses_and_hits_as_its_configuration_changes():
    assert run_example("toy") == ["miss", "miss", "hit", "miss", "hit"]
    assert run_example("toy") == ["hit"] * 5


@pytest.mark.slow
def test_the_example_registers_by_entry_point_under_any_name(tmp_path, monkeypatch):
    (tmp_path / "toy-1.dist-info").mkdir()
    (tmp_path / "toy-1.dist-info/entry_points.txt").write_text("[fxpasses.devices]\nprivateuse1=toy_backend:ToyBackend")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert run_python("-c", BY_ENTRY_POINT, "npu", cwd=EXAMPLE).strip() == "ToyBackend"
