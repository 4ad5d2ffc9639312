"""Seeded fuzzing of our own readers: a mangled file must be read, or refused with an `InputError`, within the caps.

For a longer run, from the folder `tests`: python -m networks.formats.fuzzing FIRST_SEED COUNT [FORMAT ...]
"""

import json
import logging
import os
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import traceback
from io import BytesIO
from pathlib import Path

import h5py
import numpy as np
import onnx
from networks.formats.onnx.graphs import Graph
from networks.formats.onnx.test_import import OPERATORS, SHAPE
from onnx import helper
from znn.engine import InputError, load_network, ops
from znn.engine.legacy.options import ZnnConfig
from znn.engine.legacy.training import translate
from znn.engine.networks.formats.onnx.folding import ON_CONSTANTS
from znn.engine.networks.formats.onnx.translate import OPERATORS as TRANSLATED
from znn.engine.networks.summary import summarize

CPU_SECONDS = 10  # For one file.
MEMORY_BYTES = 3 << 30
NUMBERS = [0, 1, 2, 3, -1, -7, 64, 4097, 65_536, 10**5, 10**9, 2**63 - 1]
VALUES = [*NUMBERS, 10**400, 1.5, 1e308, "", "input", "é\0", True, [], [1, 1], [[0, 1]] * 3, [10**9] * 3, {}]
WORDS = ["nan", "-inf", "9" * 5000, "0x" + "f" * 5000, "%(eta)s", "%", "~nobody-here/a", "[", "'", "\0", "a" * 5000]
TOML = """outputs = "end"
[inputs]
input = 2
[[layer]]
name = "first"
type = "conv"
channels = 8
size = [1, 3, 3]
dilation = 1
groups = 2
padding = "same"
norm = "batch"
activation = "prelu"
init = "gaussian"
init_args = [0, 1]
[[layer]]
type = "max_pool"
size = [1, 2, 2]
stride = [1, 2, 2]
[[layer]]
type = "conv_transpose"
channels = 8
size = [1, 2, 2]
stride = [1, 2, 2]
[[layer]]
type = "resize"
factor = [1, 2, 2]
[[layer]]
type = "average_pool"
size = [1, 2, 2]
[[layer]]
type = "pad"
padding = [0, 1, 1]
[[layer]]
name = "cut"
type = "crop"
margins = [0, 1, 1]
[[layer]]
type = "add"
inputs = ["first", "cut"]
[[layer]]
type = "lrn"
depth = 1
[[layer]]
name = "end"
type = "recurrent"
channels = 2
[[layer.step]]
type = "slice"
stop = 2
"""
GROUPS = {
    "nodes input": {"type": "input", "size": "1"},
    "edges conv": {"type": "conv", "init": "uniform", "init_args": "0,1", "size": "1,2,2", "stride": "1,1,1"}
    | {"repeat": "1,1,1", "input": "input", "output": "hidden"},
    "nodes hidden": {"type": "transfer", "function": "tanh", "function_args": "2,1", "size": "2"},
    "edges pool": {"type": "max_filter", "size": "1,2,2", "stride": "1,2,2", "input": "hidden", "output": "pooled"},
    "nodes pooled": {"type": "sum", "size": "2"},
    "edges cut": {"type": "crop", "offset": "0,1,1", "input": "pooled", "output": "output"},
    "nodes output": {"type": "sum", "size": "2"},
}
ZNN = "".join(f"{head}\n" + "".join(f"{k} {v}\n" for k, v in keys.items()) for head, keys in GROUPS.items())
SPEC = """[image1]
fnames = volume.npy
pp_types = standard2D
[label1]
fnames = volume.npy
fmasks = volume.npy
[sample1]
input = 1
output = 1
"""
CONFIG = """[parameters]
fnet_spec = good.znn
fdata_spec = data.spec
num_threads = 1
out_type = boundary
cost_fn = auto
train_net_prefix = run
train_load_net = run_current.h5
train_range = 1-1
train_outsz = 1,5,5
eta = 0.01
anneal_factor = 0.9
Num_iter_per_annealing = 100
is_data_aug = yes
Max_iter = 10
"""


def mangled_text(text, rng):
    for _ in range(rng.randint(1, 2)):
        lines, word = text.split("\n"), rng.choice(list(re.finditer(r"\w+", text)))
        at, other = rng.randrange(len(lines)), rng.choice(re.findall(r"\w+", text))
        if rng.random() < 0.3:
            lines[at : at + 1] = rng.choice([[], [lines[at], rng.choice(lines)], [f" {lines[at]}"], [lines[at]] * 2000])
            text = "\n".join(lines)
        elif rng.random() < 0.6:
            number = rng.choice(list(re.finditer(r"\b\d+\b", text)))
            text = text[: number.start()] + str(rng.choice(NUMBERS)) + text[number.end() :]
        else:
            new = rng.choice([other, rng.choice(WORDS), json.dumps(rng.choice(VALUES))])
            text = text[: word.start()] + new + text[word.end() :]
    return text


def flip_a_bit(path, rng):
    content = np.fromfile(path, np.uint8)
    content[rng.choice(np.flatnonzero(np.convolve(content > 0, np.ones(5), "same")))] ^= 1 << rng.randrange(8)
    content.tofile(path)


def mangle_tree(tree, rng):
    """Replace one value, at any depth, in nested lists and dictionaries."""
    key = rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if tree[key] and isinstance(tree[key], dict | list) and rng.random() < 0.85:
        mangle_tree(tree[key], rng)
    else:
        tree[key] = rng.choice([*VALUES, None, float("nan")])


def read(path):
    """What `znn info` does, and then the graph that inference would build; or for a config, what training reads."""
    if path.endswith(".cfg"):
        translate(ZnnConfig(path), None, {})
        return
    is_small = summarize(path)["parameters"] < 10**7  # Else its weights are a fair cost.
    network = load_network(path)
    if is_small and (not network.recurrent or network.geometry.smallest[0] < 100):
        network.build(ops.variable("x", (1, network.input_channels, *network.geometry.smallest)))


def fuzz_toml(rng):
    Path("net.toml").write_text(mangled_text(TOML, rng))
    read("net.toml")


def fuzz_znn(rng):
    Path("net.znn").write_text(mangled_text(ZNN, rng))
    read("net.znn")


def fuzz_cfg(rng):
    files = {"net.cfg": CONFIG, "data.spec": SPEC}
    name = rng.choice(list(files))
    for path, text in (files | {name: mangled_text(files[name], rng)}).items():
        Path(path).write_text(text)
    read("net.cfg")


def fuzz_onnx(rng):
    opset, build = rng.choice(list(OPERATORS.values()))
    g = Graph(*rng.choice([SHAPE, SHAPE, ("n", 4, "z", "y", "x")]), opset=opset)
    file = onnx.load(g.save("net.onnx", build(g)))
    node, constants = rng.choice(file.graph.node), file.graph.initializer
    lists = [each.ints for each in node.attribute if each.ints] + [each.dims for each in constants if each.dims]
    match rng.randrange(7):
        case 0 if lists:
            numbers = rng.choice(lists)
            numbers[rng.randrange(len(numbers))] = rng.choice(NUMBERS)
        case 1 if node.attribute:
            attribute = rng.choice(node.attribute)
            attribute.CopyFrom(helper.make_attribute(attribute.name, rng.choice([*NUMBERS, 1.5, "x", [1, 1]])))
        case 2 | 3 if constants:
            tensor = rng.choice(constants)
            array = onnx.numpy_helper.to_array(tensor).copy()
            array.flat[rng.randrange(array.size)] = rng.choice(NUMBERS)
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
        case 4:
            node.input[rng.randrange(len(node.input))] = rng.choice(["", "x", *(each.name for each in constants)])
        case 5:
            node.op_type = rng.choice(sorted({*TRANSLATED, *ON_CONSTANTS}))
        case _:
            flip_a_bit("net.onnx", rng)
            return read("net.onnx")
    Path("net.onnx").write_bytes(file.SerializeToString())
    return read("net.onnx")


def fuzz_model(rng):
    Path("net.h5").write_bytes(Path(rng.choice(["local.h5", "global.h5", "recurrent.h5"])).read_bytes())
    if rng.random() < 0.3:
        flip_a_bit("net.h5", rng)
    else:
        with h5py.File("net.h5", "r+") as file:
            header = json.loads(file.pop("header")[()])
            mangle_tree(rng.choice([header, header["network"], header["network"]["layers"]]), rng)
            file["header"] = np.bytes_(json.dumps(header))
    read("net.h5")


def fuzz_checkpoint(rng):
    datasets = {"conv/filters": np.ones((1, 2, 1, 2, 2)), "hidden/biases": np.ones(2)}
    for head, keys in GROUPS.items():
        kind, name = head.split()
        datasets |= {f"{name}/{key}": value for key, value in (keys | {"group_type": kind[:-1]}).items()}
    name, kind, image = rng.choice(list(datasets)), rng.randrange(4), BytesIO()
    with h5py.File(image, "w") as file:
        file.update({key: value for key, value in datasets.items() if key != name or not kind})
        if kind == 1:
            file[name] = rng.choice([*NUMBERS, *map(str, VALUES[:15]), [10**9] * 3, np.ones((1, 2, 1, 2, 2), complex)])
        elif kind == 2:
            file.create_dataset(name, rng.choice([(10**12,), (1, 2, 1, 10**5, 10**5), (), (2,)]), "f4")
        elif kind == 3:
            file[name] = rng.choice([h5py.SoftLink(f"/{name}"), h5py.ExternalLink("net.h5", "/"), file["/"]])
    Path("net.h5").write_bytes(image.getvalue())
    if not kind:
        flip_a_bit("net.h5", rng)
    read("net.h5")


def nested_functions(body, depth=30):
    """A file whose functions each call the next twice."""
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("f", 1)]
    functions = [helper.make_function("f", "F0", ["a"], ["b"], body, opsets)]
    for k in range(depth):
        calls = [helper.make_node(f"F{k}", [x], [y], domain="f") for x, y in ("at", "tb")]
        functions.append(helper.make_function("f", f"F{k + 1}", ["a"], ["b"], calls, opsets))
    g = Graph(*SHAPE)
    file = onnx.load(g.save("net.onnx", getattr(g, f"F{depth}")("x", domain="f")))
    file.functions.extend(functions)
    return file.SerializeToString()


def repeated(step, times):
    """A file that applies `step(graph, x, large)` again and again, where `large` is a constant that takes no space."""
    g = Graph(*SHAPE)
    x, large = "x", g.ConstantOfShape([4, 4, 100, 100, 100])
    for _ in range(times):
        x = step(g, x, large)
    return Path(g.save("net.onnx", x)).read_bytes()


def costly():
    """Small files that are made to take as much time or memory as they can."""
    layer = '[[layer]]\ntype = "conv"\nsize = 1\nchannels = '
    references = "".join(f"a{k + 1} = " + f"%(a{k})s" * 30 + "\n" for k in range(8))
    yield "a.cfg", f"[DEFAULT]\na0 = x\n{references}[parameters]\nfdata_spec = %(a8)s"
    yield "b.cfg", "[parameters]\na" + " " * 500_000 + "b"
    yield "c.cfg", "[parameters]\n" + "x\n" * 400_000
    yield "d.cfg", "[parameters]\n" + "".join(f"k{k} = 1\n" for k in range(80_000))
    yield "e.cfg", CONFIG.replace("1-1", "1-50000," * 12_000 + "1")
    yield "f.cfg", "[parameters]\n" + ("x" * 200 + "\n") * 4900
    yield "a.znn", "nodes input\n" + "q 1\n" * 250_000
    yield "b.znn", "nodes input\n" + "".join(f"q{k} 1\n" for k in range(100_000))
    yield "a.toml", layer + "9" * 5000
    yield "b.toml", layer + "0x" + "f" * 5000
    yield "c.toml", (layer + '22000\ninit = "xavier"\n') * 2
    yield "d.toml", (layer + f"1\nstride = {10**18}\n") * 4000
    yield "e.toml", "a = " + "[" * 100_000
    name = "".join(map(chr, random.Random(0).choices(range(200, 2000), k=200_000)))
    yield "f.toml", f'{layer}1\nname = "{name}"\n{layer}1\ninputs = "{name[::-1]}"'
    image = BytesIO()
    with h5py.File(image, "w") as file:
        file["input/group_type"] = "node"
    content = bytearray(image.getvalue())
    content[content.index(b"GCOL") + 25] ^= 1  # The length of the first string, which now ends in free space.
    yield "a.h5", bytes(content)
    yield "a.onnx", nested_functions([helper.make_node("Relu", ["a"], ["b"])])
    yield "b.onnx", nested_functions([helper.make_node("F0", ["a"], ["b"], domain="f")], 0)
    yield "c.onnx", nested_functions([helper.make_node("Identity", ["a"], ["b"])])
    small = helper.make_node("Constant", [], ["c"], value_int=1)
    yield "d.onnx", nested_functions([small, helper.make_node("Identity", ["a"], ["b"])])
    yield "e.onnx", repeated(lambda g, x, large: g.Add(x, g.ReduceSum(large)), 2000)
    yield "f.onnx", repeated(lambda g, x, _: g.Conv(x, g.Expand(1.0, [4, 4, 9999, 9999, 9999])), 1)
    yield "g.onnx", repeated(lambda g, x, _: g.Min(x, g.Expand(1.0, [10**9, *SHAPE[1:]])), 1)
    yield "h.onnx", repeated(lambda g, x, _: g.MaxPool(x, kernel_shape=[10**9] * 3, pads=[10**9 // 2] * 6), 1)
    yield "i.onnx", repeated(lambda g, x, _: g.Concat(*[x] * 5000, axis=1), 2)


FORMATS = {name.removeprefix("fuzz_"): value for name, value in globals().copy().items() if name.startswith("fuzz_")}


def is_read(case, action, argument):
    """Run one case, and print any fault. A crash, or running past the cap on time, ends the process."""
    print(case, file=sys.stderr, flush=True)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # By default the signal kills, even inside a library.
    try:
        action(argument)
    except InputError:
        return False
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        print("fault:", case, repr(error)[:100], f"{Path(place.filename).name}:{place.lineno}", flush=True)
    return True


def main(first, count, *formats):
    logging.disable()
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    shutil.unpack_archive(Path(__file__).parents[2] / "fixtures" / "format-1-models.tar.xz")
    Path("good.znn").write_text(ZNN)
    Path("data.spec").write_text(SPEC)
    np.save("volume.npy", np.ones((2, 9, 9), np.uint8))
    for path, content in () if formats else costly():
        Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())
        is_read(path, read, path)
    for name in formats or FORMATS:
        seeds = range(int(first), int(first) + int(count))
        print("read:", name, sum(is_read(f"{name} {seed}", FORMATS[name], random.Random(seed)) for seed in seeds))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(*sys.argv[1:])
