import copy
import hashlib
import json
import warnings
import zipfile
from contextlib import contextmanager

import torch

import fxpasses
from tests.standalone.models import BATCH, CUTS, Decoder, tokens


def compiled_decoder(target, model=None, **options):
    """Gives the compiled model, and an eager twin with state of its own."""
    model = (model or Decoder()).to(target.device)
    twin = copy.deepcopy(model)
    settings = target.options(CUTS, options)
    return fxpasses.compile(model, (tokens(4, target.device),), dynamic_shapes=BATCH, options=settings), twin


@torch.no_grad()
def follows(fast, twin, batches=(4, 4, 4, 1, 1, 1, 7, 8, 2), **tolerance):
    device = twin.cache.device
    for batch in batches:
        given = tokens(batch, device)
        torch.testing.assert_close(fast(given), twin(given), **({"atol": 1e-4, "rtol": 1e-4} | tolerance))


@contextmanager
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", fxpasses.FxpassesWarning)
        yield


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rewrite(path, change):
    """Lets `change(manifest, members)` edit a file, and then makes every hash right again."""
    parts = members(path)
    manifest = json.loads(parts["manifest.json"])
    change(manifest, parts)
    for name in manifest["parts"]:
        manifest["parts"][name] = {"bytes": len(parts[name]), "sha256": hashlib.sha256(parts[name]).hexdigest()}
    parts["manifest.json"] = json.dumps(manifest).encode()
    parts["manifest.sha256"] = hashlib.sha256(parts["manifest.json"]).hexdigest().encode()
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)


def as_of_another_release(manifest, parts=None):
    for build in manifest["builds"]:
        build["built_for"]["fxpasses"] = "0" * 64
