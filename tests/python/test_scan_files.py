"""Scans as people save them give the same points, or a message that names the cause."""

import io
import itertools

import numpy as np
import pytest

from hotlayers._cli import main
from hotlayers._cli.workloads.scans import generate_scan, read_scan

# A machine that runs only the GPU's tests may lack these two.
laspy, pypcd4 = pytest.importorskip("laspy"), pytest.importorskip("pypcd4")

POINTS = np.random.default_rng(0).uniform(-2, 2, (200, 3)).astype(np.float32)
KITTI = np.column_stack([POINTS, np.full(200, 0.5, np.float32)]).tobytes()


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def npz(**arrays):
    np.savez_compressed(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def ply(encoding, kind="float", newline="\n", comment="made by a scanner", camera=False):
    header = ["ply", f"format {encoding} 1.0", f"comment {comment}", "element vertex 200"]
    header += [f"property {kind} {axis}" for axis in "xyz"]
    header += ["element face 0", "element camera 1", "property float view_px"] * camera
    if encoding == "ascii":
        body = "".join(f"{x!r} {y!r} {z!r}{newline}" for x, y, z in POINTS.tolist()).encode()
        body += b"0\n" * camera
    else:
        order = "<" if "little" in encoding else ">"
        body = POINTS.astype(order + {"float": "f4", "double": "f8"}[kind]).tobytes()
        body += bytes(4 * camera)
    return newline.join([*header, "end_header", ""]).encode("latin-1") + body


def pcd(encoding):
    columns = np.column_stack([POINTS[:, 0] ** 2, POINTS])
    cloud = pypcd4.PointCloud.from_points(columns, ("intensity", "x", "y", "z"), [np.float32] * 4)
    cloud.save(buffer := io.BytesIO(), encoding)
    return buffer.getvalue()


def text_pcd(separator=" ", newline="\n"):
    header = ["# Büro", "VERSION .7", "FIELDS x y z", "SIZE 4 4 4", "TYPE F F F", "COUNT 1 1 1"]
    header += ["WIDTH 20", "HEIGHT 10", "VIEWPOINT 0 0 0 1 0 0 0", "POINTS 200", "DATA ascii"]
    rows = [separator.join(map(repr, row)) for row in POINTS.tolist()]
    return newline.join([*header, *rows, ""]).encode("latin-1")


def las(points):
    header = laspy.LasHeader(point_format=3)
    header.scales, header.offsets = [0.001] * 3, points.min(0).round()
    cloud = laspy.LasData(header)
    cloud.x, cloud.y, cloud.z = points.T
    cloud.write(buffer := io.BytesIO())
    return buffer.getvalue()


GOOD_FILES = {
    "scan.bin": KITTI,
    "SCAN.BIN": KITTI,
    "plain.npy": npy(POINTS),
    "wide.npy": npy(np.asfortranarray(np.column_stack([POINTS, POINTS]).astype(">f8"))),
    "named.npy": npy(np.rec.fromarrays(POINTS.T[::-1], names="z,y,x")),
    "little.ply": ply("binary_little_endian"),
    "big.ply": ply("binary_big_endian", "double"),
    "text.ply": ply("ascii"),
    "windows.ply": b"\xef\xbb\xbf" + ply("ascii", newline="\r\n"),
    "latin.ply": ply("binary_little_endian", comment="Größe, up to end_header"),
    "pcl.ply": ply("binary_little_endian", camera=True),
    "pcl_text.ply": ply("ascii", camera=True),
    "one.npz": npz(anything=POINTS),
    "several.npz": npz(colors=POINTS**2, points=POINTS, labels=np.arange(200)),
    "axes.npz": npz(**dict(zip("xyz", POINTS.T, strict=True))),
    "binary.pcd": pcd(pypcd4.Encoding.BINARY),
    "compressed.pcd": pcd(pypcd4.Encoding.BINARY_COMPRESSED),
    "text.pcd": text_pcd(),
    "windows.pcd": text_pcd("\t", " \r\n"),
}
BAD_FILES = {
    "missing.bin": (None, "No such file"),
    "empty.ply": (b"", "it is empty"),
    "scan.e57": (KITTI, "must end in one of .bin, .npy, .npz, .ply, .pcd, .las"),
    "cut.bin": (KITTI[:-5], "truncated"),
    "five.bin": (np.column_stack([POINTS, POINTS[::-1, :2]]).tobytes(), "with --columns"),
    "noise.bin": (np.random.default_rng(0).bytes(4096), "give --dtype"),
    "planar.bin": (np.frombuffer(KITTI, "f4").reshape(-1, 4).T.tobytes(), "a row for each point"),
    "alike.bin": (np.random.default_rng(0).random((400, 6), "f4").tobytes(), "with --columns"),
    "tiny.bin": (POINTS[:20].tobytes(), "with --columns"),
    "cut.npy": (npy(POINTS)[:-40], "truncated"),
    "text.npy": (b"1 2 3\n", "not a NumPy array"),
    "flat.npy": (npy(POINTS.ravel()), "expected [points, 3 or more]"),
    "columns.npy": (npy(POINTS.T), "Transpose it"),
    "six_columns.npy": (npy(np.vstack([POINTS.T, POINTS.T])), "with --columns"),
    "two.npz": (npz(a=POINTS, b=POINTS), "its arrays are ['a', 'b']"),
    "cut.npz": (npz(points=POINTS)[:-40], "truncated"),
    "cut.pcd": (pcd(pypcd4.Encoding.BINARY)[:-32], "198 of its 200 points"),
    "cut_compressed.pcd": (pcd(pypcd4.Encoding.BINARY_COMPRESSED)[:-32], "truncated"),
    "cut_text.pcd": (b"\n".join(text_pcd().split(b"\n")[:-50]), "151 of its 200 points"),
    "raw.pcd": (KITTI, "its header has no end"),
    "cut.las": (las(POINTS)[:-68], "truncated"),
    "raw.las": (KITTI, "not an uncompressed LAS file"),
    "none.npy": (npy(POINTS[:0]), "it has no points"),
    "nan.npy": (npy(POINTS * np.nan), "none of its 200 points is finite"),
    "outlier.npy": (npy(np.vstack([POINTS, [1e30, 0, 0]])), "Remove its outliers"),
    "cut.ply": (ply("binary_little_endian")[:-24], "truncated"),
    "cut_text.ply": (b"\n".join(ply("ascii").split(b"\n")[:-50]), "truncated"),
    "cut_line.ply": (ply("ascii")[:-30], "truncated"),
    "cut_header.ply": (ply("ascii")[:60], "truncated"),
}


@pytest.mark.parametrize("name", GOOD_FILES)
def test_every_format_gives_the_same_points(tmp_path, name):
    (tmp_path / name).write_bytes(GOOD_FILES[name])
    points, dropped = read_scan(tmp_path / name)
    assert np.array_equal(points, POINTS)
    assert dropped == 0


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_names_the_cause(tmp_path, capsys, name):
    content, cause = BAD_FILES[name]
    if content is not None:
        (tmp_path / name).write_bytes(content)
    assert main(["demo", str(tmp_path / name)]) == 1
    assert cause in capsys.readouterr().err


def test_demo_drops_and_counts_non_finite_points(tmp_path, capsys):
    np.save(tmp_path / "scan.npy", np.vstack([POINTS, [np.nan, 0, 0], [0, np.inf, 0]]))
    assert main(["demo", str(tmp_path / "scan.npy")]) == 0
    assert "200 points, 2 non-finite dropped" in capsys.readouterr().out


def test_a_las_file_keeps_the_millimetres_of_map_coordinates(tmp_path):
    points = POINTS + np.array([500_000.0, 5_000_000.0, 300.0])
    (tmp_path / "scan.las").write_bytes(las(points))
    assert abs(read_scan(tmp_path / "scan.las")[0] - points).max() < 0.001


def layouts(points, random):
    """What datasets store after x, y and z."""
    count = len(points)
    unit, rings = random.random((count, 3)), np.arange(count) % 32
    normals = random.normal(size=(count, 3))
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    yield from ([], [unit[:, 0]], [np.zeros(count)], [unit[:, 0] * 255 // 1, rings])
    yield from ([unit], [unit * 255 // 1], [normals], [unit, rings], [unit, normals])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("scene", ["street", "room", "grid"])
def test_a_bin_files_layout_is_found(tmp_path, scene, dtype):
    random = np.random.default_rng(0)
    points = {
        "street": lambda: generate_scan(beams=16)[0][:4800],
        "room": lambda: random.uniform([0.3, 0.3, 0.3], [6, 9, 3], (4800, 3)),
        "grid": lambda: random.integers(0, [200, 100, 30], (4800, 3)),
    }[scene]().astype(dtype)
    for rest in layouts(points, random):
        np.column_stack([points, *rest]).astype(dtype).tofile(tmp_path / "scan.bin")
        assert np.array_equal(read_scan(tmp_path / "scan.bin")[0], points)


@pytest.mark.parametrize("beams", [16, 32, 64])
def test_a_bin_file_that_was_widened_from_float16(tmp_path, beams):
    points = generate_scan(beams=beams)[0].astype(np.float16).astype(np.float32)
    np.pad(points, [(0, 0), (0, 2)]).tofile(tmp_path / "scan.bin")
    assert np.array_equal(read_scan(tmp_path / "scan.bin")[0], points)


@pytest.mark.parametrize(
    ("name", "content"),
    {
        "six.bin": np.hstack([POINTS, POINTS]).tobytes(),
        "rows.npy": npy(np.hstack([POINTS, POINTS])),
        "transposed.npy": npy(np.hstack([POINTS, POINTS]).T),
        "flat.npz": npz(points=np.hstack([POINTS, POINTS]).ravel()),
    }.items(),
    ids=itertools.count(),
)
def test_columns_settles_the_layout(tmp_path, capsys, name, content):
    (path := tmp_path / name).write_bytes(content)
    assert np.array_equal(read_scan(path, columns=6)[0], POINTS)
    for columns in "7", "2":
        assert main(["demo", str(path), "--columns", columns]) == 1
        assert "--columns" in capsys.readouterr().err


@pytest.mark.parametrize("count", [1, 2, 31, 32, 40, 64])
def test_a_kitti_file_of_a_few_points(tmp_path, count):
    (tmp_path / "scan.bin").write_bytes(KITTI[: 16 * count])
    assert np.array_equal(read_scan(tmp_path / "scan.bin")[0], POINTS[:count])


def test_dtype_settles_a_file_too_small_to_tell(tmp_path, capsys):
    POINTS[:20].astype(np.float16).tofile(path := tmp_path / "scan.bin")
    assert main(["demo", str(path), "--columns", "3", "--dtype", "float16"]) == 0
    assert " 20 points" in capsys.readouterr().out


REAL_SCANS = {
    "kitti_000000.bin": 115_384,
    "kitti_000001.bin": 120_268,
    "nuscenes_multisweep_f16.bin": 271_156,
    "3dmatch_0.ply": 258_342,
    "pcl_room_scan1.pcd": 112_586,
    "small_gicp_source.ply": 69_792,
}


@pytest.mark.parametrize("name", REAL_SCANS)
def test_real_scans_open(scans, name):
    if not (scans / name).exists():
        pytest.skip(f"HOTLAYERS_SCANS lacks {name}")
    assert len(read_scan(scans / name)[0]) == REAL_SCANS[name]
