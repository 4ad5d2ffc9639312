"""`torch.compile(module, backend="znn")` against eager PyTorch."""

import copy
import gc
import logging
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def runs(monkeypatch, caplog):
    """The programs that znn has run, so that no test passes because PyTorch did all the work."""
    from znn.engine.runtime.program import Program

    torch.compiler.reset()
    torch.manual_seed(0)
    caplog.set_level(logging.INFO, "znn")
    monkeypatch.setattr(logging.getLogger("znn"), "propagate", True)
    seen, run = [], Program.run
    monkeypatch.setattr(Program, "run", lambda self, feeds: seen.append(self) or run(self, feeds))
    return seen


class Net(nn.Module):
    """A convolution, followed by any function of its result and the layers in `more`."""

    def __init__(self, then=lambda y: y, *more, axes=3):
        super().__init__()
        self.conv = getattr(nn, f"Conv{axes}d")(2, 4, 3, padding=1)
        self.then, self.more = then, nn.ModuleList(more)

    def forward(self, x):
        return self.then(self.conv(x), *self.more)


def compiled(module, **options):
    return torch.compile(module, backend="znn", **options)


def volume(*size, batch=2):
    return torch.randn(batch, 2, *(size or (4, 6, 7)))


def close(got, wanted):
    torch.testing.assert_close(got, wanted, atol=1e-5, rtol=1e-4, check_stride=False)


@torch.no_grad()
def agrees(module, *inputs, **options):
    fast = compiled(module, **options)
    for x in inputs or [volume()]:
        close(fast(x), module(x))


def u_net(y, norm, down, up, last):
    y = F.leaky_relu(norm(y), 0.1, inplace=True)
    grown = F.interpolate(up(down(F.max_pool3d(y, 2))), size=y.shape[2:], mode="trilinear")
    return last(torch.cat([y, grown], 1)).softmax(1)


def test_a_u_net_runs_whole_at_every_size(runs, caplog):
    layers = nn.InstanceNorm3d(4, affine=True), nn.Conv3d(4, 4, 1), nn.ConvTranspose3d(4, 4, 2, 2), nn.Conv3d(8, 3, 1)
    agrees(Net(u_net, *layers), volume(), volume(5, 8, 9, batch=3), volume(6, 7, 11), volume())
    assert len(runs) == 4
    assert set(caplog.messages) == {"znn runs 4 of 4 convolutions."}


def trained_norm():
    norm = nn.BatchNorm2d(4)
    for array in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        array.data.uniform_(0.5, 2)
    return norm.eval()


def filters(y, frozen, grouped, transposed, linear):
    return (
        frozen(y),
        F.group_norm(y, 2),
        grouped(y),
        transposed(y),
        y * linear(F.adaptive_avg_pool2d(y, 1).flatten(1))[..., None, None],
        F.avg_pool2d(y, 3, 2, 1, ceil_mode=True),
        F.max_pool2d(y, (2, 3), padding=1, dilation=(2, 1)),
        F.interpolate(y, scale_factor=1.7),
        F.interpolate(y, (46, 3), mode="nearest-exact"),
        F.interpolate(y, scale_factor=(0.6, 2.3), mode="bilinear"),
        F.interpolate(y, (9, 9), mode="bilinear", align_corners=True),
        F.pad(y, (1, -2, 0, 3)),
        F.pad(y, (2, 1, 1, 0), "circular"),
        F.pixel_shuffle(y, 2),
    )


def arithmetic(y):
    a, b = y.chunk(2, dim=1)
    gates = F.gelu(a) + F.silu(b) - F.hardswish(a) * F.softplus(b, 2) + torch.minimum(a, b).clamp(max=0.1) ** 2
    return 1 - gates / 3, F.normalize(y)[:, -1:, 1::2], y.mean((2, 3)), torch.cat([a, b], -1)


def test_each_kind_of_operation(caplog):
    grouped = nn.Conv2d(4, 4, (2, 3), padding="same", dilation=(1, 2), groups=2, padding_mode="reflect")
    transposed = nn.ConvTranspose2d(4, 6, 3, (2, 1), 1, (1, 0), groups=2)
    agrees(Net(filters, trained_norm(), grouped, transposed, nn.Linear(4, 4), axes=2), volume(14, 9))
    agrees(Net(arithmetic, axes=2), volume(14, 9))
    agrees(Net(axes=1), volume(20))
    assert len(caplog.messages) == 3
    assert "PyTorch" not in caplog.text


def test_what_znn_lacks_stays_with_pytorch_and_is_logged(runs, caplog):
    def attend(y, last):
        tokens = y.flatten(2).transpose(1, 2)
        return last(F.scaled_dot_product_attention(tokens, tokens, tokens).transpose(1, 2).reshape(y.shape))

    agrees(Net(attend, nn.Conv3d(4, 4, 1)))
    assert len(runs) == 2
    assert "1 scaled_dot_product_attention: znn lacks it" in caplog.text


def test_unsupported_arguments_stay_with_pytorch(runs):
    def unusual(y):
        return 2**y, y.clamp(min=y.mean(1, True)), torch.add(y, y, alpha=2), F.pad(y, (1, 1), value=3), y.softmax(-1)

    agrees(Net(unusual))
    assert len(runs) == 1


@torch.no_grad()
def test_changed_weights_are_seen_however_they_change(runs):
    net, x = Net(), volume()
    fast, weight = compiled(net), net.conv.weight
    changes = [
        lambda: net.load_state_dict(Net().state_dict()),
        lambda: weight.data.mul_(2),
        lambda: weight.detach().numpy().__setitem__((3, 1, 2, 2, 2), 5),
        lambda: setattr(net.conv.bias, "data", torch.randn(4)),
    ]
    for calls in (2, 1):  # Weights that change before every call are fed, and not packed.
        for change in changes:
            change()
            for _ in range(calls):
                close(fast(x), net(x))
    assert runs[0] is runs[1] is not runs[2]
    assert runs[9] is runs[10]


@torch.no_grad()
def test_models_that_share_a_graph_keep_their_own_programs_and_free_them(runs):
    nets, x = [Net(), Net()], volume()
    for net in nets * 2:
        close(compiled(net)(x), net(x))
    assert runs[0] is runs[2] is not runs[1]
    program = weakref.ref(runs[1])
    runs.clear()
    del nets, net
    gc.collect()
    assert program() is None


@torch.no_grad()
def test_any_layout_goes_in_and_pytorchs_comes_out(runs):
    net, last = Net(), torch.channels_last_3d
    for x in (volume(4, 6, 14)[..., ::2], volume().to(memory_format=last), volume(batch=1).expand(2, -1, -1, -1, -1)):
        got, wanted = compiled(net, dynamic=False)(x), net(x)
        close(got, wanted)
        assert got.stride() == wanted.stride()
    agrees(net.to(memory_format=last))
    assert len(runs) == 4


def test_other_types_stay_with_pytorch(runs, caplog):
    with torch.autocast("cpu"):
        agrees(Net())
    agrees(Net().bfloat16(), volume().bfloat16())
    assert not runs
    assert [record.levelname for record in caplog.records if "bfloat16" in record.message] == ["WARNING"] * 2


@torch.no_grad()
def test_train_mode_keeps_its_statistics_and_random_numbers(runs):
    net, x = Net(lambda y, norm, drop: drop(norm(y)), nn.BatchNorm3d(4), nn.Dropout()), volume()
    twin, results = copy.deepcopy(net), []
    for each in (compiled(net), twin):
        torch.manual_seed(1)
        results.append([each(x), each(x), each.eval()(x), list(each.buffers())])
    close(*results)
    assert len(runs) == 3


def test_work_in_place_and_shared_memory(runs):
    def tangled(y):
        before, same = y.clone(), F.dropout(y, training=False)
        same += 1
        part = y[:, 1:3]
        part.mul_(2)
        y[:, 0] = 7
        return before, y, part, same

    net, x = Net(tangled), volume()
    agrees(net, x)
    with torch.no_grad():
        before, y, part, same = compiled(net)(x)
    y.zero_()
    assert before.all() and not part.any() and not same.any()
    assert len(runs) == 2


@torch.no_grad()
def test_an_input_that_the_module_changes_is_read_first(runs):
    conv, x = Net(), volume()

    def function(x):
        y = conv(x)
        return y + conv(x.relu_())

    mine = x.clone()
    close(compiled(function)(mine), function(x))
    close(mine, x)
    assert len(runs) == 2


def test_calls_from_several_threads_keep_their_outputs(runs):
    net, inputs = Net(), [volume() for _ in range(24)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(torch.inference_mode()(compiled(net)), inputs))
    close(outputs, [net(x) for x in inputs])
    assert len(runs) == 24


def test_pytorchs_number_of_threads_is_followed(runs, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    agrees(Net())
    assert runs[0].threads == 1


def test_a_call_without_no_grad_is_fast_and_has_right_gradients(runs):
    net, x = Net(lambda y: y.tanh() * 2), volume().requires_grad_()
    net.conv.bias.register_hook(lambda gradient: gradient * 2)

    def derivatives(module):
        y = module(x).relu_()
        first = torch.autograd.grad(y.square().mean(), [x, *net.parameters()], create_graph=True)
        return y, first, torch.autograd.grad(first[0].square().sum(), net.conv.weight)

    fast = compiled(net)
    for _ in range(2):
        close(derivatives(fast), derivatives(net))
    assert len(runs) == 1  # After the first backward pass, nothing is computed twice.


def test_a_frozen_layer_runs_in_znn_while_the_rest_trains(runs):
    net, x = Net(lambda y, head: (hidden := head(y), hidden.tanh()), nn.Conv3d(4, 4, 1)), volume()
    net.conv.requires_grad_(False)
    outputs = compiled(net)(x), net(x)
    close(*(torch.autograd.grad(last.sum(), [hidden, net.more[0].weight]) for hidden, last in outputs))
    assert len(runs) == 1


def test_a_shape_that_changes_in_place_stays_with_pytorch(caplog):
    agrees(Net(lambda y: y.transpose_(2, 3).relu()), volume(5, 5, 5))
    assert "transpose_" in caplog.text


@torch.no_grad()
def test_monai_keeps_its_metadata(runs, caplog):
    monai = pytest.importorskip("monai")
    net, image = Net(torch.relu), monai.data.MetaTensor(volume(6, 9, 7, batch=1), affine=torch.eye(4) * 2)
    got, wanted = (monai.inferers.sliding_window_inference(image, (4, 6, 7), 2, each) for each in (compiled(net), net))
    close(got, wanted)
    close(compiled(net)(image).affine, image.affine)
    assert len(runs) == 3
    assert set(caplog.messages) == {"znn runs 1 of 1 convolutions."}


def test_cellpose_is_taken_out_of_mkldnn(caplog):
    core, resnet = (pytest.importorskip(f"cellpose.{name}") for name in ("core", "resnet_torch"))
    net, x = resnet.CPnet([2, 4], 3, 3, mkldnn=True), volume(8, 8).numpy()
    wanted, fast = core._forward(net, x), compiled(net)
    for _ in range(2):
        close(core._forward(fast, x), wanted)
    assert caplog.messages == ["znn runs 11 of 11 convolutions."]


def test_no_winograd_tile_is_chosen_that_rounds_too_much(runs):
    from znn.engine import ops
    from znn.engine.runtime.program import Program

    agrees(Net())
    layer = ops.conv(ops.variable("x", (1, 32, 64, 64, 64)), ops.variable("w", (32, 32, 3, 3, 3)))
    (schedule,) = Program({"y": layer}, runs[0].settings).whole.schedules.values()
    assert schedule.algorithm == "winograd"
    assert max(schedule.input_tile) <= 6


@pytest.mark.parametrize("tuning", [{"mode": "max-autotune"}, {"options": {"epilogue_fusion": True}}])
def test_settings_for_pytorchs_own_compiler_are_passed_over(runs, tuning):
    net, x = Net().eval(), torch.randn(1, 2, 4, 6, 8)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(net, backend="znn", **tuning)(x), net(x))
    assert runs
