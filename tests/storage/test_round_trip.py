"""`save` and `load`: structures, precision, merging, the registry, and invalid files."""

import collections
import dataclasses
import json
import os
import re
import subprocess
import sys
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import stats

import posterax as pax
from posterax.storage import registry
from posterax.tracing.program import find_program_keys
from tests import references
from tests.inference.problems import KEY, SCALAR_PROBLEM
from tests.noise.catalogue import NOISES

MANIFEST = "posterax.manifest"
ENSEMBLE = pax.Ensemble([1.0, 2.0, 4.0])
WORKER_SCRIPT = """
import sys, jax, posterax as pax
from tests.inference.problems import SCALAR_PROBLEM
pax.save(sys.argv[1], pax.importance(SCALAR_PROBLEM, 1, key=jax.random.key(1)))
"""


class Point(typing.NamedTuple):
    depth: jax.Array
    label: str


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result.npz"


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for left, right in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert type(left) is type(right)
        assert np.asarray(left).dtype == np.asarray(right).dtype
        assert np.shape(left) == np.shape(right)
        assert np.asarray(left).tobytes() == np.asarray(right).tobytes()


def replace_in_manifest(path, old, new):
    with np.load(path) as archive:
        arrays = dict(archive)
    manifest = arrays[MANIFEST].tobytes().decode()
    assert old in manifest
    arrays[MANIFEST] = np.frombuffer(manifest.replace(old, new).encode(), np.uint8)
    np.savez(path, **arrays)


def test_containers_and_dtypes_are_preserved(path):
    dtypes = bool, np.int32, np.float16, jnp.bfloat16, np.float32
    value = {
        "kind": [jax.device_put(np.arange(3).astype(dtype)) for dtype in dtypes],
        "a/b.é": {2: (), 1: Point(jnp.zeros((0, 2)), "top")},
        "ordered": collections.OrderedDict(z=None, a=(np.float64(0.1), np.array(2**40))),
        "scalars": [float("nan"), -float("inf"), 1.0, 1, True, ENSEMBLE],
    }
    pax.save(path, value)
    assert_identical(pax.load(path, namedtuples=[Point]), value)
    point = pax.load(path)["a/b.é"][1]
    assert (type(point).__name__, point._fields, point.label) == ("Point", Point._fields, "top")
    with pytest.raises(ValueError, match=r"has a Point with the fields \('depth', 'label'\)"):
        pax.load(path, namedtuples=[collections.namedtuple("Point", "x y")])


@pytest.mark.parametrize("convert", [jax.device_put, np.asarray])
def test_float64_is_never_truncated(path, convert):
    values = 1e9 + np.arange(3.0)
    with references.enable_float64():
        pax.save(path, pax.Ensemble.create_unchecked(convert(values), convert(np.zeros(3))))
        assert_array_equal(pax.load(path).values, values)
    with pytest.raises(ValueError, match=r"holds float64 arrays.*jax_enable_x64"):
        pax.load(path)


def test_float32_is_promoted_to_the_working_precision(path):
    pax.save(path, ENSEMBLE)
    with references.enable_float64():
        assert_array_equal(pax.load(path).values, np.array([1.0, 2.0, 4.0]), strict=True)


@pytest.mark.thorough
def test_run_from_another_process_merges(path):
    environment = os.environ | {"PYTHONHASHSEED": "random"}
    subprocess.run([sys.executable, "-c", WORKER_SCRIPT, path], check=True, env=environment)
    loaded = pax.load(path)
    first, second = (pax.importance(SCALAR_PROBLEM, 1, key=k) for k in (KEY, jax.random.key(1)))
    merged = first.merge(loaded)
    assert_identical(merged, first.merge(second))
    expected = references.ReferencePosterior(0.5, 0.5**0.5, stats.norm(0, 2**0.5).logpdf(1))
    references.assert_within_errors(merged, expected)
    with pytest.raises(pax.InferenceError, match="different keys"):
        loaded.merge(second)


@pytest.mark.thorough
def test_likelihoods_of_built_in_noises_are_stored(path):
    """`merge` needs equal tree structures. A likelihood with traced code is not in a result."""
    layout_y = {"a": np.ones(3), "b": np.ones(3)}
    noises = [row.build() for row in NOISES.values()]
    noises += [pax.noise.Poisson(), pax.noise.UnknownScale()]
    pairs = [(noise.trace_user_code((3,)), np.ones(3, np.float32)) for noise in noises]
    for part in NOISES["gaussian-cov"].build(), pax.noise.Laplace(1):
        forward = dict.fromkeys(layout_y, np.eye(3))
        parts = {"a": part, "b": pax.noise.Gaussian(1)}
        problem, y = pax.Problem(pax.priors.Normal(size=3), forward, parts).trace_with_data(
            layout_y
        )
        pairs.append((problem.noise, y))
    for noise, y in pairs:
        abstract = jax.eval_shape(noise.centre_likelihood, y, y)
        if not find_program_keys(abstract):
            likelihood = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), abstract)
            pax.save(path, likelihood)
            assert_identical(pax.load(path), likelihood)


def test_every_result_type_is_registered():
    def find_subclasses(cls):
        return {cls}.union(*map(find_subclasses, cls.__subclasses__()))

    def find_classes(annotation):
        return {annotation}.union(*map(find_classes, typing.get_args(annotation)[:2]))

    registered = set(registry.TYPES.values())
    required = find_subclasses(pax.Posterior) | find_subclasses(pax.Ensemble)
    for cls in registered - set(registry._LIKELIHOOD_TYPES.values()):
        for annotation in typing.get_type_hints(cls).values():
            if "Callable" not in repr(annotation):
                required |= find_classes(annotation)
    missing = {
        cls.__name__
        for cls in required - registered
        if isinstance(cls, type) and cls.__module__.startswith("posterax.")
    }
    assert missing == {"Problem", "StateSpaceModel", "Likelihood"}  # not stored, or abstract
    assert len(registered) == len(registry.TYPES)


def test_fields_are_matched_by_name(path, monkeypatch):
    pax.save(path, pax.sequence.Moments(mean=1.0, std=2.0))
    fields = [("std", float), ("mean", float), ("skew", float, 0.0)]
    moved_dataclass = dataclasses.make_dataclass("Moved", fields)
    moved_namedtuple = collections.namedtuple("Moved", "std mean skew", defaults=[0.0])
    for cls in moved_dataclass, moved_namedtuple:
        monkeypatch.setitem(registry.TYPES, "sequence_moments", cls)
        assert pax.load(path) == cls(2.0, 1.0, 0.0)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "has format version 2, .* upgrade posterax"),
        ("sequence_moments", "os.system", "contains a 'os.system', which this posterax does not"),
        ('"std"', '"skew"', r"has a Moments with the fields \['skew'\]"),
        (', "std": 2.0', "", r"without the required fields \['std'\]"),
        ('"record"', '"set"', "contains a value of kind 'set'"),
        ('"fields"', '"other"', "has a damaged manifest"),
        ("{", "[", "has a damaged manifest"),
    ],
)
def test_unknown_contents_are_named(path, old, new, message):
    pax.save(path, pax.sequence.Moments(mean=1.0, std=2.0))
    replace_in_manifest(path, old, new)
    with pytest.raises(ValueError, match=message):
        pax.load(path)


def test_foreign_and_truncated_files_are_named(path):
    pax.save(path, ENSEMBLE)
    checkpoint = references.CHECKPOINT_DIRECTORY / "format_1_weigh.npz"
    for content, message in (
        (b"", "is empty"),
        (json.dumps({"mean": 1}).encode(), "is not an .npz archive"),
        (path.read_bytes()[:-30], "is truncated or damaged"),
        (checkpoint.read_bytes(), "is a checkpoint"),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"cannot load {re.escape(str(path))}: it {message}"):
            pax.load(path)
    for array, message in (np.ones(2), "not written by posterax"), (np.array([{}]), "plain array"):
        np.savez(path, mean=array)
        with pytest.raises(ValueError, match=message):
            pax.load(path)


def test_no_damaged_byte_changes_the_result(path):
    values = np.arange(9000, dtype=np.float32)  # longer than the read buffer of zipfile
    pax.save(path, values)
    content = path.read_bytes()
    for index in *range(700), *range(len(content) - 200, len(content)):
        path.write_bytes(content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :])
        try:
            assert_array_equal(pax.load(path), values, strict=True)
        except ValueError as error:
            assert str(error).startswith("cannot load")


def test_failed_save_leaves_the_existing_file(path, monkeypatch):
    def fsync_with_full_disk(descriptor):
        raise OSError("No space left on device")

    pax.save(path, ENSEMBLE)
    content = path.read_bytes()
    with pytest.raises(TypeError, match=r"cannot save result\['model'\], of type Problem"):
        pax.save(path, {"draws": ENSEMBLE, "model": SCALAR_PROBLEM})
    with pytest.raises(TypeError, match=r"result\.values is traced"):
        jax.eval_shape(lambda draws: pax.save(path, draws), ENSEMBLE)
    with pytest.raises(TypeError, match="the first argument, path, must be"):
        pax.save(ENSEMBLE, path)
    monkeypatch.setattr(os, "fsync", fsync_with_full_disk)
    with pytest.raises(OSError, match="No space"):
        pax.save(path, 1.0)
    assert path.read_bytes() == content and list(path.parent.iterdir()) == [path]


def test_save_follows_links_and_keeps_permissions(path):
    link = path.with_name("link")
    link.symlink_to(path)
    path.touch(mode=0o600)
    pax.save(link, 1.0)
    assert pax.load(path) == 1.0 and link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(FileNotFoundError, match=r"the directory .*missing does not exist"):
        pax.save(path.parent / "missing" / "result.npz", 1.0)
    with pytest.raises(FileExistsError, match="not a regular file"):
        pax.save(path.parent, 1.0)
