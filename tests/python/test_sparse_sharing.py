"""Layers share their maps without keys, and a pass builds its maps ahead."""

import copy
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from sparse_models import SHAPE, counted_calls, scan

from hotlayers import spconv
from hotlayers._ops import sparse_pyramid


def subm(kernel=3, **options):
    return spconv.SubMConv3d(4, 4, kernel, **options).double()


def down(kernel=2, stride=2, **options):
    return spconv.SparseConv3d(4, 4, kernel, stride, **options).double()


def alone(layer, x):
    """With nothing known of the input, nor of the layer's last call."""
    fresh = spconv.SparseConvTensor(x.features, x.indices.clone(), x.spatial_shape, x.batch_size)
    return copy.deepcopy(layer)(fresh)


def assert_same(actual, expected):
    assert torch.equal(actual.indices, expected.indices)
    assert torch.equal(actual.features, expected.features)


@pytest.fixture
def built(monkeypatch):
    """The number of maps in each call that builds some."""
    counts, fill = [], sparse_pyramid.fill_maps

    def counting(sites, route, *rest):
        counts.append(len(route))
        return fill(sites, route, *rest)

    monkeypatch.setattr(sparse_pyramid, "fill_maps", counting)
    return counts


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_equal_windows_share_a_map_and_later_passes_build_all_at_once(device, built, mode):
    layers = [subm(), subm(indice_key="a"), subm(1), subm(indice_key="b"), down(indice_key="d")]
    layers += [subm(), subm(), spconv.SparseInverseConv3d(4, 4, 2, "d").double(), subm(), subm(5)]
    model = spconv.SparseSequential(*layers).to(device)
    with mode():
        x = scan(300, 4, device)
        with counted_calls() as calls:
            first = model(x)
        assert (built, calls["sparse_map"]) == ([1] * 4, 1)
        with counted_calls() as calls:
            assert_same(model(x), first)
    assert (built[4:], calls["sparse_map"], calls["find_pyramid_sites"]) == ([5], 0, 1)


def test_pointwise_layers_build_no_map(device, built):
    x = scan(300, 4, device)
    y = spconv.SparseSequential(subm(1), down(1, 1), subm(1)).to(device)(x)
    y.features.sum().backward()
    assert not built


def test_two_layers_on_one_input_share_while_a_result_lives(built):
    x, first, second = scan(100, 4, "cpu"), subm(), subm()
    y = first(x)
    assert_same(second(x), alone(second, x))
    assert built == [1, 1]  # The second is for the comparison.
    storage = weakref.ref(next(iter(y.indice_dict.pyramid.maps.values())).storage)
    del y
    assert storage() is None


def test_other_threads_and_streams_build_their_own(device, built):
    y = subm().to(device)(scan(100, 4, device))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(subm().to(device), y).result()
    assert built == [1, 1]
    if device.type == "cuda":
        layer = subm().cuda()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            layer(y)
        torch.cuda.synchronize()
        assert built == [1, 1, 1]


def test_rows_wrapped_anew_share_by_their_indice_dict(built):
    y = subm()(scan(100, 4, "cpu"))
    subm()(spconv.SparseConvTensor(y.features, y.indices, SHAPE, 2, indice_dict=y.indice_dict))
    assert built == [1]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "edit",
    [
        lambda y: y.indices[:, 1:].mul_(2),
        lambda y: setattr(y, "indices", y.indices.flip(0)),
        lambda y: setattr(y, "spatial_shape", [16, 16, 17]),
    ],
)
def test_an_edit_ends_the_sharing(mode, edit):
    first, second = down(3, 1, padding=1), down(3, 1, padding=1)
    with mode():
        y = subm()(scan(100, 4, "cpu"))
        first(y)
        edit(y)
        assert_same(second(y), alone(second, y))


def test_a_key_does_not_hide_an_edit():
    y, layer = subm(indice_key="a")(scan(100, 4, "cpu")), subm(indice_key="a")
    layer(y).spatial_shape[0] += 1
    assert y.spatial_shape == list(SHAPE)
    y.spatial_shape[0] += 1
    with pytest.raises(ValueError, match="indice_key 'a' is for 100 rows in"):
        layer(y)


def test_a_keyed_layer_hands_on_what_is_known_of_its_sites(built):
    y = subm(indice_key="a")(scan(100, 4, "cpu"))
    anew = spconv.SparseConvTensor(y.features, y.indices, SHAPE, 2, indice_dict=y.indice_dict)
    assert subm(indice_key="a")(anew)._sites is y._sites
    assert built == [1]


def test_a_new_pass_sees_an_edit_that_leaves_no_mark():
    x, layer = scan(100, 4, "cpu"), subm()
    before = layer(x)
    x.indices.numpy()[:, 1:] //= 2
    assert_same(layer(x), alone(layer, x))
    assert before.indices is x.indices


def test_strided_layers_that_share_have_their_own_indices(built):
    x, layers = subm(1)(scan(100, 4, "cpu")), [down() for _ in range(3)]
    first, second = layers[0](x), layers[1](x)
    assert built == [1]
    first.indices.zero_()
    assert_same(second, alone(layers[1], x))
    assert_same(layers[2](x), alone(layers[2], x))


def test_an_inverse_after_an_edit_still_undoes_its_layer():
    x, strided = scan(100, 4, "cpu"), down(indice_key="d")
    inverse = spconv.SparseInverseConv3d(4, 4, 2, "d").double()
    expected = inverse(alone(strided, x))
    y = strided(x)
    y.indices.zero_()
    assert_same(inverse(y), expected)


def test_fixed_shapes_share_by_key_alone():
    x, first, second = scan(100, 4, "cpu"), subm(), subm()
    x.voxel_num = torch.tensor([100], dtype=torch.int32)
    with torch.no_grad():
        y = first(x)
        x.voxel_num.fill_(60)
        expected = alone(second, y.select_by_index(torch.arange(60)))
        assert torch.equal(second(y).features[:60], expected.features)


def test_a_wrong_guess_is_dropped(built):
    x, first, wide = scan(100, 4, "cpu"), subm(), down(20, 20)
    wide(first(x))
    x.spatial_shape = [16, 16, 16]  # Which the wide window no longer fits.
    assert_same(first(x), alone(first, x))
    del built[:]
    first(x)
    assert built == [1]


def test_a_level_may_grow_past_the_first_estimate(device):
    layer = spconv.SparseConvTranspose3d(4, 4, 5, 5).to(device, torch.float64)
    assert len(layer(scan(100, 4, device)).indices) == 100 * 125


def test_a_pickle_holds_only_the_keyed_maps():
    y = spconv.SparseSequential(subm(indice_key="a"), subm(5))(scan(100, 4, "cpu"))
    keyed = pickle.loads(pickle.dumps(y.replace_feature(y.features.detach()))).indice_dict
    assert (type(keyed), list(keyed)) == (dict, ["a"])
