"""sparsify, densify and load_state_dict on torch's own modules."""

import copy
import functools
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

import torch_sparse_ext as tse
from layers import assert_same_state, prune_weights, pruned, reloaded, sparse_layer, sparse_names
from oracle import BSR, CSR, stored_in


def mlp(*sizes):
    return nn.Sequential(*(nn.Linear(a, b) for a, b in zip(sizes, sizes[1:], strict=False)))  # noqa: RUF007


def transformer():
    return nn.Transformer(8, 2, 2, 1, 16, dropout=0, batch_first=True)


@pytest.mark.parametrize("options", [{}, {"compact": False}, {"layout": BSR, "blocksize": 2}])
@pytest.mark.parametrize("is_training", [False, True])
def test_torchs_transformer(device, options, is_training):
    dense = prune_weights(transformer()).train(is_training)
    model, (source, target) = copy.deepcopy(dense), torch.randn(2, 2, 5, 8)
    assert tse.nn.sparsify(model, **options) is model
    assert len(sparse_names(model)) == 10
    with torch.set_grad_enabled(is_training):
        assert_close(model(source, target), dense(source, target))
    assert {module.training for module in model.modules()} == {is_training}
    assert tse.nn.densify(model) is model
    assert_same_state(model, dense.state_dict())
    assert list(model.state_dict()) == list(dense.state_dict())
    assert [type(each) for each in model.modules()] == [type(each) for each in dense.modules()]


@pytest.mark.parametrize("where", ["layers.0", "layers.1", "layers.1.self_attn"])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_an_encoder_with_padding_and_few_sparse_layers(where):
    dense, x = prune_weights(transformer().encoder).eval(), torch.randn(2, 5, 8)
    model = tse.nn.sparsify(copy.deepcopy(dense), filter=lambda name, _: name.startswith(where))
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    assert_close(*(each(x, src_key_padding_mask=padding)[~padding] for each in (model, dense)))


@pytest.mark.integration
def test_a_transformer_layer_compiles_and_exports():
    torch.compiler.reset()
    dense, x = prune_weights(transformer().encoder.layers[0]).eval(), torch.randn(2, 5, 8)
    model = tse.nn.sparsify(copy.deepcopy(dense))
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), dense(x))
    assert_close(torch.export.export(model, (x,)).module()(x), dense(x))


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize(
    "use",
    [
        lambda w, x: functional.linear(x, w),
        lambda w, x: functional.linear(input=x, weight=w, bias=torch.ones(8)),
        lambda w, x: x.to(w.device, w.dtype) @ w.T,
        lambda w, x: torch.matmul(x, w.t()) + torch.mm(w, x.mT).mT,
        lambda w, x: (w @ x.mT) * w.size(1) / w.shape[0] * w.dim(),
        lambda w, x: functional.linear(x, 2 * w) + functional.linear(x, torch.cat([w, w])[8:]),
    ],
)
def test_code_that_reads_the_weight(use, compact):
    layer, x = sparse_layer((8, 6), CSR, compact=compact), torch.randn(5, 6)
    dense = layer.weight().to_dense()
    outputs = use(layer.weight, x), use(dense, x)
    assert_close(
        *((out, torch.autograd.grad(out.sin().sum(), layer.weight.values)) for out in outputs)
    )


def test_there_is_one_layer_class_and_it_is_a_linear():
    layer = tse.nn.sparsify(prune_weights(mlp(6, 8)))[0]
    assert type(layer) is tse.nn.Linear
    assert isinstance(layer, nn.Linear)
    assert tse.nn.SparseLinear is tse.nn.Linear
    assert [name for name, _ in layer.named_parameters()] == ["bias", "weight.values"]
    before = copy.deepcopy(layer)
    assert_same_state(reloaded(layer), before.state_dict())
    layer.reset_parameters()
    assert torch.equal(stored_in(layer.weight()), stored_in(before.weight()))
    assert not torch.equal(layer.weight.values, before.weight.values)


def test_what_a_layer_keeps(device):
    model = prune_weights(mlp(6, 8, 4, 2)).double()
    model[0].weight.requires_grad_(False), model[1].bias.requires_grad_(False), model[1].eval()
    model[0].note, seen = "kept", []
    handle = model[0].register_forward_hook(lambda module, *_: seen.append(module))
    for convert in (tse.nn.sparsify, tse.nn.densify):
        convert(model, **({"filter": lambda *_: True} if convert is tse.nn.sparsify else {}))
        assert [
            (each.weight.requires_grad, each.bias.requires_grad, each.training) for each in model
        ] == [(False, True, True), (True, False, False), (True, True, True)]
        assert model(torch.ones(6).double()).dtype == model[0].weight.dtype == torch.float64
        assert (seen.pop(), model[0].note) == (model[0], "kept")
    handle.remove()
    model(torch.ones(6).double())
    assert not seen


class Masked(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.register_buffer("mask", mask)

    def forward(self, weight):
        return weight * self.mask


def test_prune_and_parametrizations():
    model, x = mlp(6, 8, 4, 2), torch.randn(5, 6)
    prune.l1_unstructured(model[0], "weight", 0.5), prune.l1_unstructured(model[0], "bias", 2)
    parametrize.register_parametrization(model[1], "weight", Masked(torch.arange(8) < 4))
    model[0].weight_orig.data *= 2  # As an optimizer does, which leaves `weight` stale.
    twin = [model[0].weight_orig * model[0].weight_mask, model[1].weight, model[2].weight]
    expected = x
    for layer, weight in zip(model, twin, strict=True):
        expected = functional.linear(expected, weight, layer.bias)
    tse.nn.sparsify(model)
    assert sparse_names(model) == ["0", "1"]
    assert_close(model(x), expected)
    assert all(each.requires_grad and each.is_leaf for each in model.parameters())
    assert not prune.is_pruned(model)


def test_tied_and_shared_layers():
    model = prune_weights(mlp(8, 8, 8, 8))
    model[1].weight = model[0].weight
    model.append(model[2])
    tse.nn.sparsify(model, filter=lambda *_: True)
    assert sparse_names(model) == ["2"]
    assert (model[3], model[1].weight) == (model[2], model[0].weight)
    fresh = mlp(8, 8, 8, 8)
    tse.nn.load_state_dict(fresh.append(fresh[2]), model.state_dict())
    assert fresh[3] is fresh[2]


def test_a_model_that_is_one_layer():
    layer, x = prune_weights(nn.Linear(6, 8)), torch.randn(5, 6)
    expected, fresh = layer(x), nn.Linear(6, 8)
    assert type(tse.nn.sparsify(layer)) is tse.nn.Linear
    tse.nn.load_state_dict(fresh, layer.state_dict())
    assert type(tse.nn.densify(layer)) is nn.Linear
    assert_close((layer(x), fresh(x)), (expected, expected))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_one_warning_names_the_layers_that_stay():
    model = prune_weights(
        mlp(8, 8, 6, 4).extend([Doubled(4, 4), nn.Linear(4, 4, device="meta")]), 0.1
    )
    with pytest.warns(UserWarning) as caught:
        tse.nn.sparsify(model, layout=BSR, blocksize=4)
    (warning,) = caught
    assert warning.filename == __file__
    for part in ("4 x 4 do not divide ('1', '2')", "of its own ('3')", "not all in memory ('4')"):
        assert part in str(warning.message)
    assert sparse_names(model) == ["0"]
    with pytest.warns(UserWarning, match=r"several experts \('5'\)"):
        tse.nn.densify(model.append(sparse_layer()))
    assert sparse_names(model) == ["5"]


def test_a_lazy_layer_stays_dense():
    with pytest.warns(UserWarning, match="not all in memory"):
        assert not sparse_names(tse.nn.sparsify(nn.Sequential(nn.LazyLinear(3))))


@pytest.mark.parametrize(
    ("zeros", "options", "why"),
    [
        (0, {}, "under 30% zeros"),
        (29, {}, "under 30% zeros"),
        (30, {}, None),
        (99, {}, None),
        (100, {}, "only zeros"),
        (30, {"layout": BSR, "blocksize": 2}, "under 30% zero blocks of 2 x 2"),
        (40, {"layout": BSR, "blocksize": 2}, None),
        (40, {"layout": BSR, "blocksize": 4}, "blocks of 4 x 4 do not divide"),
        (50, {"filter": lambda *_: False}, "not been chosen by the filter"),
        (0, {"filter": lambda *_: True}, None),
    ],
)
def test_which_layers_are_taken(zeros, options, why, recwarn):
    model = mlp(10, 10)
    model[0].weight.data.view(-1)[:zeros] = 0
    assert sparse_names(tse.nn.sparsify(model, **options)) == ([] if why else ["0"])
    assert ["no layer was converted" in str(each.message) for each in recwarn] == [True] * bool(why)
    assert (why or "sparse_") in tse.nn.summary(model)


def test_summary():
    model = nn.Sequential(nn.Embedding(4, 8), *mlp(8, 64, 8, 4), nn.Linear(4, 2, device="meta"))
    model[3].weight = model[0].weight
    model[1].weight.data[16:] = 0
    with pytest.warns(UserWarning, match="not all in memory"):
        table = tse.nn.summary(tse.nn.sparsify(model))
    assert repr(table).splitlines() == [
        "weight    shape   sparsity  bytes  storage",
        "0.weight  4 x 8       0.0%    128  dense: it is not a linear layer's",
        "1.weight  64 x 8     75.0%  1,060  sparse_csr, compact",
        "2.weight  8 x 64      0.0%  2,048  dense: it has under 30% zeros",
        "3.weight  4 x 8       0.0%      0  dense: it has a tied weight",
        "4.weight  2 x 4          ?     32  dense: it has a weight that is not all in memory",
        "total                36.4%  3,268",
    ]
    assert "not been through sparsify" in tse.nn.summary(prune_weights(mlp(8, 8)))


def test_a_forward_set_on_the_layer():
    model, x = prune_weights(mlp(8, 8, 8)), torch.randn(8)
    plain = model[0].forward
    model[0].forward = functools.wraps(plain)(lambda x: 2 * plain(x))
    model[1].forward = model[1].forward  # As a wrapper that was taken off leaves it.
    expected, dense = model(x).detach(), weakref.ref(model[1].weight)
    with pytest.warns(UserWarning, match=r"a forward or a state of its own \('0'\)"):
        assert sparse_names(tse.nn.sparsify(model)) == ["1"]
    assert_close(model(x), expected)
    gc.collect()
    assert dense() is None


@pytest.mark.parametrize(
    "options", [{"layout": BSR}, {"layout": torch.sparse_coo}, {"blocksize": 2}]
)
def test_bad_arguments_change_nothing(options):
    model = prune_weights(mlp(6, 8))
    with pytest.raises(RuntimeError, match="sparse_ext::sparsify: "):
        tse.nn.sparsify(model, **options)
    with pytest.raises(TypeError, match="model to be a module"):
        tse.nn.sparsify(model.state_dict())
    assert not sparse_names(model)


def test_each_dense_weight_is_freed_before_the_next_is_converted():
    model, alive = prune_weights(mlp(8, 8, 8, 8)), []
    weights = [weakref.ref(layer.weight) for layer in model]
    with nn.modules.module.register_module_module_registration_hook(
        lambda parent, *_: (
            alive.append(sum(w() is not None for w in weights)) if parent is model else None
        )
    ):
        tse.nn.sparsify(model)
    assert alive == [3, 2, 1]


def test_progress(capsys, monkeypatch):
    tse.nn.sparsify(prune_weights(mlp(8, 8, 8)))
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(tse.nn._progress, "_MANY_WEIGHTS", 100)
    model = tse.nn.sparsify(prune_weights(mlp(8, 8, 8)))
    assert capsys.readouterr().err.endswith("sparsify: 2 of 2 layers, 100%\n")
    tse.nn.densify(model, progress=False)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("options", [{}, {"compact": False, "layout": BSR, "blocksize": 2}])
@pytest.mark.parametrize("is_meta", [False, True])
def test_load_state_dict_swaps_layers_in(device, options, is_meta):
    saved = tse.nn.sparsify(
        prune_weights(transformer()), filter=lambda name, _: "2" not in name, **options
    )
    model, x = transformer().to("meta") if is_meta else transformer(), torch.randn(2, 5, 8)
    assert not any(tse.nn.load_state_dict(model, reloaded(saved.state_dict()), assign=is_meta))
    assert sparse_names(model) == sparse_names(saved)
    assert_same_state(model, saved.state_dict())
    assert_close(model(x, x), saved(x, x))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("fault", ["damaged", "missing"])
def test_a_failed_load_leaves_the_whole_model_as_it_was(fault, assign):
    model, saved = (prune_weights(mlp(6, 8, 8, 8, 4)) for _ in range(2))
    tse.nn.sparsify(model[1])
    state = tse.nn.sparsify(saved, filter=lambda name, _: name != "2").state_dict()
    layers, parameters = list(model), list(model.parameters())
    before, optimizer = copy.deepcopy(model.state_dict()), torch.optim.Adam(parameters, lr=0)
    model(torch.ones(6)).sum().backward(), optimizer.step()
    state["3.weight.compressed_indices"].add_(1) if fault == "damaged" else state.pop("3.bias")
    with pytest.raises(RuntimeError, match=r"cannot load '3\.weight|Missing key"):
        tse.nn.load_state_dict(model, state, assign=assign)
    assert list(model) == layers
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert_same_state(model, before)
    model(torch.ones(6)).sum().backward(), optimizer.step()


def test_from_dense_of_a_frozen_and_of_a_meta_weight():
    dense, x = prune_weights(nn.Linear(6, 8)).requires_grad_(False), torch.randn(5, 6)
    frozen = tse.nn.SparseLinear.from_dense(dense.weight, dense.bias, layout=CSR)
    assert not any(each.requires_grad for each in frozen.parameters())
    assert tse.nn.SparseLinear.from_dense(dense.weight.data, layout=CSR).weight.requires_grad
    for compact in (False, True):
        with torch.device("meta"):
            empty = nn.Linear(6, 8)
            layer = tse.nn.SparseLinear.from_dense(
                empty.weight, empty.bias, layout=BSR, blocksize=2, compact=compact
            )
        assert layer(x.to("meta")).shape == (5, 8)
        layer.load_state_dict(frozen.state_dict(), assign=True)
        assert_close(layer(x), dense(x))


def test_from_dense_with_a_mask(device):
    weight, mask = pruned((8, 6)), pruned((8, 6)) != 0
    for given in (mask, tse.to_ragged(mask, CSR)):
        r = tse.nn.SparseLinear.from_dense(weight, layout=CSR, mask=given).weight()
        assert torch.equal(stored_in(r), mask)
        assert torch.equal(r.to_dense(), weight * mask)


def test_a_mask_in_a_module_moves_and_is_saved():
    def holder(before):
        return nn.ModuleDict(
            {"mask": tse.nn.SparseWeight(tse.window_mask(9, 9, before, blocksize=2))}
        )

    model, other, x = holder(3).type(torch.float64).to(torch.half), holder(0), torch.randn(9, 4)
    other.load_state_dict(reloaded(model.state_dict()))
    expected = tse.attention(x, x, x, tse.window_mask(9, 9, 3, blocksize=2))
    assert_close([tse.attention(x, x, x, each.mask()) for each in (model, other)], [expected] * 2)
    assert model.to("meta").mask().plain_indices.is_meta


def test_a_mask_as_a_buffer():
    model, other, masks = (
        nn.Module(),
        nn.Module(),
        [tse.window_mask(9, 9, n, blocksize=2) for n in (3, 0)],
    )
    for module, mask in zip((model, other), masks, strict=True):
        module.register_buffer("mask", mask)
    other.load_state_dict(reloaded(model.double().state_dict()))
    assert torch.equal(other.mask.to_dense(), model.mask.to_dense())
    assert other.mask.values is not model.mask.values
    assert model.to("meta").mask.plain_indices.is_meta
    with pytest.raises(TypeError, match="copy_ into a weight"):
        sparse_layer().weight().copy_(sparse_layer().weight())
