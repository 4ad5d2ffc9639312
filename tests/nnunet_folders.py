"""Small results folders as nnU-Net v2 writes them, made without it or PyTorch, and its prediction in plain float64."""

import json
import pickle
import zipfile
from dataclasses import dataclass, field
from itertools import combinations, product
from pathlib import Path

import nibabel
import numpy as np
from reference import conv
from scipy import ndimage, special

WIDTHS = (4, 8)
CT = {"mean": 90.0, "std": 25.0, "percentile_00_5": 60.0, "percentile_99_5": 130.0}


class Opcodes(bytes):
    """Goes into a pickle as it is."""


def pickled(value, storages):
    """Return the opcodes of a value, with each array as one of PyTorch's tensors. Its bytes go into `storages`."""
    if isinstance(value, Opcodes):
        return value
    if isinstance(value, dict):
        items = b"".join(pickled(part, storages) for pair in value.items() for part in pair)
        return b"ccollections\nOrderedDict\n)R(" + items + b"u"
    if isinstance(value, tuple):
        return b"(" + b"".join(pickled(part, storages) for part in value) + b"t"
    if isinstance(value, np.ndarray):
        storages.append(np.asfortranarray(value))  # So that the strides matter.
        return tensor(
            str(len(storages) - 1), value.shape, np.array(storages[-1].strides) // value.itemsize, value.dtype
        )
    return pickle.dumps(value, 2)[2:-1]


def tensor(key, shape, strides, dtype="float32", offset=0):
    kind = {"float32": b"Float", "float16": b"Half", "int64": b"Long"}[str(dtype)]
    storage = Opcodes(pickled(("storage", Opcodes(b"ctorch\n%sStorage\n" % kind), key, "cuda:0", 0), []) + b"Q")
    arguments = pickled((storage, offset, tuple(shape), tuple(map(int, strides)), False, {}), [])
    return Opcodes(b"ctorch._utils\n_rebuild_tensor_v2\n" + arguments + b"R")


def save_pth(path, value):
    storages = []
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("name/data.pkl", b"\x80\x02" + pickled(value, storages) + b".")
        for key, array in enumerate(storages):
            file.writestr(f"name/data/{key}", array.tobytes("F"))
    return path


def save_nifti(path, voxels, spacing=(1, 1, 1), turn=((1, 0, 0), (0, 1, 0), (0, 0, 1)), unit="mm"):
    """Write z,y,x voxels. The columns of `turn` are the directions of x, y and z."""
    image = nibabel.Nifti1Image(voxels.T, nibabel.affines.from_matvec(np.multiply(turn, spacing[::-1]), (5, -7, 9)))
    image.header.set_xyzt_units(unit)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(image, path)
    return path


def scan(shape=(9, 13, 11), channels=1, seed=0):
    """Return a smooth c,z,y,x image inside an empty margin, with an empty corner and an enclosed hole."""
    noise = np.random.default_rng(seed).standard_normal((channels, *shape))
    image = (100 + 120 * ndimage.gaussian_filter(noise, (0, 1, 1, 1))).clip(1, 255)
    image[:, :3, :4, :4] = image[:, 4:6, 6:8, 5:7] = 0
    return np.pad(image, [(0, 0), (2, 1), (0, 3), (1, 2)]).astype(np.float32)


@dataclass
class Results:
    """A configuration with two stages and random weights."""

    configuration: str = "3d_fullres"
    trainer: str = "nnUNetTrainer"
    folds: tuple = (0,)
    patch: tuple = (8, 8, 8)
    spacing: tuple = (1.0, 1.0, 1.0)
    schemes: tuple = ("ZScoreNormalization",)
    masked: bool = False
    residual: bool = False
    labels: dict = field(default_factory=lambda: {"background": 0, "left": 1, "right": 2})
    regions: tuple = ()
    transpose: tuple = (0, 1, 2)
    mirrors: tuple | None = None
    reader: str = "SimpleITKIO"
    previous: "Results | None" = None
    is_old: bool = False

    def write(self, dataset):
        """Write the configuration's folder, and any previous stage's, into a dataset's. Return the former."""
        folder = Path(dataset, f"{self.trainer}__nnUNetPlans__{self.configuration}")
        for fold in self.folds:
            save_pth(folder / f"fold_{fold}" / "checkpoint_final.pth", self.checkpoint(fold))
        names = {"modality" if self.is_old else "channel_names": dict(enumerate(self.schemes))}
        description = names | {"labels": self.labels, "regions_class_order": self.regions or None}
        (folder / "dataset.json").write_text(json.dumps(description))
        (folder / "plans.json").write_text(json.dumps(self.plans()))
        if self.previous:
            self.previous.write(dataset)
        return folder

    def plans(self):
        axes = len(self.patch)
        name = "ResidualEncoderUNet" if self.residual else "PlainConvUNet"
        kernels, strides = [[3] * axes] * 2, [[1] * axes, [2] * axes]
        old = {
            "UNet_class_name": name, "UNet_base_num_features": WIDTHS[0], "unet_max_num_features": 320,
            "conv_kernel_sizes": kernels, "pool_op_kernel_sizes": strides, "n_conv_per_stage_encoder": [1, 1],
            "n_conv_per_stage_decoder": [1],
        }  # fmt: skip
        arguments = {
            "n_stages": 2, "features_per_stage": WIDTHS, "conv_op": f"torch.nn.modules.conv.Conv{axes}d",
            "kernel_sizes": kernels, "strides": strides, "n_conv_per_stage_decoder": [1], "conv_bias": True,
            "n_blocks_per_stage" if self.residual else "n_conv_per_stage": [1, 1], "dropout_op": None,
            "norm_op": f"torch.nn.InstanceNorm{axes}d", "norm_op_kwargs": {"eps": 1e-5, "affine": True},
            "nonlin": "torch.nn.LeakyReLU", "nonlin_kwargs": {"inplace": True},
        }  # fmt: skip
        base = old if self.is_old else {"architecture": {"network_class_name": f"a.b.{name}", "arch_kwargs": arguments}}
        base |= {"preprocessor_name": "DefaultPreprocessor", "patch_size": self.patch, "spacing": [7] * axes}
        base |= {"normalization_schemes": self.schemes, "use_mask_for_norm": [self.masked] * len(self.schemes)}
        for kind, order in ("data", 3), ("probabilities", 1), ("seg", 1):
            settings = {"is_seg": kind == "seg", "order": order, "order_z": 0, "force_separate_z": None}
            base |= {f"resampling_fn_{kind}": "resample_data_or_seg_to_shape", f"resampling_fn_{kind}_kwargs": settings}
        own = {"inherits_from": "base", "spacing": self.spacing}
        own |= {"previous_stage": self.previous.configuration} if self.previous else {}
        intensities = f"foreground_intensity_properties_{'by_modality' if self.is_old else 'per_channel'}"
        return {
            "image_reader_writer": self.reader,
            "transpose_forward": self.transpose,
            "transpose_backward": np.argsort(self.transpose).tolist(),
            intensities: dict.fromkeys(range(len(self.schemes)), CT),
            "configurations": {"base": base, self.configuration: own},
        }

    def checkpoint(self, fold):
        weights = self.weights(fold)
        weights |= {f"decoder.{key}": array for key, array in weights.items() if key.startswith("encoder.")}
        return {
            "network_weights": weights,
            "logging": {"mean_fg_dice": [np.float32(0.5)]},
            "init_args": {"configuration": self.configuration},
            "trainer_name": self.trainer,
            "inference_allowed_mirroring_axes": self.mirrors,
        }

    def weights(self, fold):
        """Return a fold's arrays, with PyTorch's names and layout."""
        rng, axes, arrays = np.random.default_rng(list(str(fold).encode())), len(self.patch), {}
        (narrow, wide), channels = WIDTHS, len(self.schemes) + (2 if self.previous else 0)

        def filters(name, first, second, side, biases):
            arrays[f"{name}.weight"] = rng.normal(0, 0.4, (first, second, *[side] * axes))
            arrays.update({f"{name}.bias": rng.normal(0, 0.1, biases)} if biases else {})

        def unit(name, inputs, outputs, side=3):
            filters(f"{name}.conv", outputs, inputs, side, outputs if side > 1 else 0)
            keys = ("weight", "bias", "running_mean", "running_var")[: 4 if self.trainer.endswith("BN") else 2]
            for key, low in zip(keys, (0.5, -0.5, -0.5, 10), strict=False):
                arrays[f"{name}.norm.{key}"] = rng.uniform(low, low + 1, outputs)

        if self.residual:
            unit("encoder.stem.convs.0", channels, narrow)
            for stage, width in enumerate(WIDTHS):
                unit(f"encoder.stages.{stage}.blocks.0.conv1", narrow, width)
                unit(f"encoder.stages.{stage}.blocks.0.conv2", width, width)
            unit("encoder.stages.1.blocks.0.skip.1", narrow, wide, 1)
        else:
            unit("encoder.stages.0.0.convs.0", channels, narrow)
            unit("encoder.stages.1.0.convs.0", narrow, wide)
        filters("decoder.transpconvs.0", wide, narrow, 2, narrow)
        unit("decoder.stages.0.convs.0", 2 * narrow, narrow)
        filters("decoder.seg_layers.0", len(self.regions) or 3, narrow, 1, len(self.regions) or 3)
        return {key: array.astype(np.float32) for key, array in arrays.items()}

    def logits(self, patches, fold):
        """Run a fold's network on n,c,z,y,x patches."""
        arrays, two = self.weights(fold), (1, 2, 2) if len(self.patch) == 2 else (2, 2, 2)

        def get(key):
            array = arrays.get(key, np.zeros(1)).astype(float)
            return array.reshape(-1, 1, 1, 1) if array.ndim == 1 else array[:, :, None] if array.ndim == 4 else array

        def convolved(name, x, stride=(1, 1, 1)):
            w = get(f"{name}.weight").swapaxes(0, 1)
            return conv(x, w, stride, padding=[(side // 2,) * 2 for side in w.shape[2:]]) + get(f"{name}.bias")

        def normed(name, x, stride=(1, 1, 1)):
            x = convolved(f"{name}.conv", x, stride)
            mean, variance = x.mean((2, 3, 4), keepdims=True), x.var((2, 3, 4), keepdims=True)
            if self.trainer.endswith("BN"):
                mean, variance = get(f"{name}.norm.running_mean"), get(f"{name}.norm.running_var")
            return (x - mean) / np.sqrt(variance + 1e-5) * get(f"{name}.norm.weight") + get(f"{name}.norm.bias")

        def leaky(x):
            return np.maximum(x, 0.01 * x)

        def block(name, x, shortcut, stride=(1, 1, 1)):
            return leaky(normed(f"{name}.conv2", leaky(normed(f"{name}.conv1", x, stride))) + shortcut)

        if self.residual:
            stem = leaky(normed("encoder.stem.convs.0", patches))
            skip = block("encoder.stages.0.blocks.0", stem, stem)
            pooled = np.mean([skip[..., z :: two[0], y::2, x::2] for z, y, x in np.ndindex(two)], axis=0)
            deep = block("encoder.stages.1.blocks.0", skip, normed("encoder.stages.1.blocks.0.skip.1", pooled), two)
        else:
            skip = leaky(normed("encoder.stages.0.0.convs.0", patches))
            deep = leaky(normed("encoder.stages.1.0.convs.0", skip, two))
        up = np.einsum("nczyx,ckabd->nkzaybxd", deep, get("decoder.transpconvs.0.weight")).reshape(skip.shape)
        joined = np.concatenate([up + get("decoder.transpconvs.0.bias"), skip], axis=1)
        return convolved("decoder.seg_layers.0", leaky(normed("decoder.stages.0.convs.0", joined)))

    def predict(self, image, spacing=(1, 1, 1), folds=None, earlier=None):
        """Return the probabilities and the labels for a c,z,y,x image. A cascade needs the `earlier` labels."""
        image, spacing = image.transpose(0, *np.add(self.transpose, 1)), np.float32(spacing)[list(self.transpose)]
        mask = ndimage.binary_fill_holes(image.any(axis=0))
        box = ndimage.find_objects(mask.astype(int))[0]
        channels = [
            self.normalized(x[box].astype(float), mask[box], s) for x, s in zip(image, self.schemes, strict=True)
        ]
        target = np.array([spacing[0], *self.spacing][-3:], float)
        shape = np.round(spacing / target * mask[box].shape).astype(int)
        channels = [resized(x, shape, 3, spacing, target) for x in channels]
        if self.previous:
            assert tuple(shape) == mask[box].shape
            channels += [earlier.transpose(self.transpose)[box] == value for value in (1, 2)]
        logits = np.mean([self.blended(np.array(channels), fold) for fold in folds or self.folds], axis=0)
        logits = np.array([resized(x, mask[box].shape, 1, target, spacing) for x in logits])
        probabilities = np.zeros((len(logits), *mask.shape))
        probabilities[0] = not self.regions
        probabilities[:, *box] = special.expit(logits) if self.regions else special.softmax(logits, axis=0)
        labels = np.zeros(mask.shape, int) if self.regions else probabilities.argmax(axis=0)
        for value, probability in zip(self.regions, probabilities, strict=False):
            labels[probability > 0.5] = value
        back = np.argsort(self.transpose)
        return probabilities.transpose(0, *back + 1), labels.transpose(back)

    def normalized(self, x, mask, scheme):
        mask = mask | (not self.masked)
        return {
            "ZScoreNormalization": mask * (x - x[mask].mean()) / x[mask].std(),
            "CTNormalization": (x.clip(CT["percentile_00_5"], CT["percentile_99_5"]) - CT["mean"]) / CT["std"],
            "RescaleTo01Normalization": (x - x.min()) / np.ptp(x),
            "RGBTo01Normalization": x / 255,
            "NoNormalization": x,
        }[scheme]

    def blended(self, x, fold):
        patch, shape = np.array([1, *self.patch][-3:]), x.shape[1:]
        short = np.maximum(patch - shape, 0)
        x = np.pad(x, [(0, 0), *zip(short // 2, short - short // 2, strict=True)])
        spare = x.shape[1:] - patch
        counts = np.ceil(spare / np.maximum(patch / 2, 1)).astype(int) + 1
        starts = product(*(np.linspace(0, n, k).round().astype(int) for n, k in zip(spare, counts, strict=True)))
        boxes = [(..., *map(slice, start, start + patch)) for start in starts]
        patches, axes = np.array([x[box] for box in boxes]), [a - len(self.patch) for a in self.mirrors or ()]
        flips = [subset for count in range(4) for subset in combinations(axes, count)]
        outputs = np.mean([np.flip(self.logits(np.flip(patches, flip), fold), flip) for flip in flips], axis=0)
        bell = np.einsum("z,y,x->zyx", *(np.exp(-0.5 * ((np.arange(p) - p // 2) / (p / 8)) ** 2) for p in patch))
        total, weight = np.zeros((outputs.shape[1], *x.shape[1:])), np.zeros(x.shape[1:])
        for box, output in zip(boxes, outputs, strict=True):
            total[box] += output * bell
            weight[box] += bell
        return (total / weight)[..., *map(slice, short // 2, short // 2 + shape)]


def resized(x, shape, order, source, target):
    """Resize between two spacings. If one is anisotropic, its coarse axis takes the nearest section."""

    def zoomed(part, sides):
        zoom = np.divide(sides, part.shape)
        return ndimage.zoom(part, zoom, order=order, mode="nearest", grid_mode=True).clip(part.min(), part.max())

    axis = next((each.argmax() for each in (source, target) if each.max() > 3 * each.min()), None)
    if axis is None:
        return zoomed(x, shape)
    nearest = ((np.arange(shape[axis]) + 0.5) * (x.shape[axis] / shape[axis])).astype(int)
    return np.stack([zoomed(x.take(index, axis), np.delete(shape, axis)) for index in nearest], axis)
