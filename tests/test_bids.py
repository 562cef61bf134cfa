import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mssmplus_app.io.bids import find_scans, t1w_metadata
from mssmplus_app.io.scans import Scan, in_order, parse_id
from mssmplus_app.io.selection import select
from mssmplus_app.messages import Exit, InputError
from mssmplus_app.options import Sources


def add(root, *stems, ending="_T1w.nii.gz", content=""):
    for stem in stems:
        folders = [part for part in stem.split("_") if part.startswith(("sub-", "ses-"))]
        path = root.joinpath(*folders, "anat", stem + ending)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    return path


def find(root, **options):
    return find_scans(Sources(bids_dir=root, output_dir=root / "out", **options))[:2]


def stems(scans):
    return [image.name.partition("_T1w")[0] for scan in scans for image in scan.images]


@pytest.mark.parametrize(
    ("chosen", "others"),
    [
        (["_run-2", "_run-10"], ["_acq-fast_run-1"]),
        (["_acq-MPRAGE"], ["_acq-flash", "_ce-gad"]),
        (["_acq-x_part-mag"], ["_acq-x_part-phase"]),
        (["_acq-a_run-1", "_acq-a_run-2"], ["_acq-a_rec-norm_run-1", "_acq-b"]),
        (["_rec-rms"], ["_echo-1", "_echo-2"]),
        (["_acq-uni"], ["_acq-inv1", "_acq-inv2"]),
        (["_acq-mprageHighres"], ["_acq-localizer", "_acq-flash", "_acq-AAHeadScout"]),
        (["_acq-spgr"], ["_acq-mp2rage", "_acq-UNIDEN"]),
    ],
)
def test_all_runs_of_the_plainest_acquisition(tmp_path, caplog, chosen, others):
    add(tmp_path, *(f"sub-01{entities}" for entities in others + chosen))
    assert stems(find(tmp_path)[0]) == [f"sub-01{entities}" for entities in chosen]
    assert ("Only the alphabet chose" in caplog.text) == ("_acq-b" in others)
    assert ("noisy background" in caplog.text) == ("_acq-uni" in chosen or "_acq-mp2rage" in others)


def test_a_visit_with_only_mp2rage_says_why_it_is_skipped(tmp_path):
    add(tmp_path, "sub-01")
    add(tmp_path, "sub-02", ending="_UNIT1.nii.gz")
    assert "MP2RAGE images have a noisy background" in find(tmp_path)[1][0]


@pytest.mark.parametrize(
    ("entities", "expected"),
    [
        ({"acquisition": "fast", "run": 2}, ["sub-01_acq-fast_run-02"]),
        ({"acquisition": "*"}, ["sub-01_acq-fast_run-01", "sub-01_acq-fast_run-02"]),
        ({"datatype": "anat", "suffix": "T1w", "acquisition": None}, ["sub-01", "sub-02"]),
    ],
)
def test_filter_file_overrides_the_rule(tmp_path, entities, expected):
    add(tmp_path, "sub-01", "sub-01_acq-fast_run-01", "sub-01_acq-fast_run-02", "sub-02")
    (tmp_path / "filter.json").write_text(json.dumps({"t1w": entities, "bold": {"task": "rest"}}))

    scans, skipped = find(tmp_path, bids_filter_file=tmp_path / "filter.json")

    assert stems(scans) == expected
    assert [line[:6] for line in skipped] == ([] if "sub-02" in expected else ["sub-02"])


@pytest.mark.parametrize(
    "content", ["{", "[]", '{"bold": {}}', '{"t1w": {"acq": "x"}}', '{"t1w": {"run": [[1]]}}', '{"t1w": {"run": "x"}}']
)
def test_faulty_filter_file_is_named(tmp_path, content):
    add(tmp_path, "sub-01")
    (tmp_path / "filter.json").write_text(content)
    with pytest.raises(InputError, match=r"filter\.json"):
        find(tmp_path, bids_filter_file=tmp_path / "filter.json")


def test_links_count_and_strays_do_not(tmp_path):
    root = tmp_path / "data"
    for image in add(root, "sub-01"), add(root, "sub-02"):
        image.unlink()
        image.symlink_to(f"../../.git/annex/{image.name[:6]}")
    (root / ".git/annex").mkdir(parents=True)
    (root / ".git/annex/sub-01").touch()
    add(root / "derivatives", "sub-04")
    add(root, "sub-03", ending="_T2w.nii.gz").with_name("._sub-03_T1w.nii.gz").touch()
    (tmp_path / "link").symlink_to(root)

    scans, skipped = find(root / ".." / "link")

    assert stems(scans) == ["sub-01", "sub-02"]
    assert len(skipped) == 1 and skipped[0].startswith("sub-03: no readable T1w image")


def test_labels_with_or_without_prefix_or_in_a_file(tmp_path):
    add(tmp_path, "sub-01", "sub-011", "sub-02", "sub-a+b")
    (tmp_path / "labels.txt").write_text("sub-01\r\na+b\r\n")
    for labels in ("01", "a+b"), ("sub-01", "sub-a+b"), (str(tmp_path / "labels.txt"),):
        assert stems(find(tmp_path, participant_label=labels)[0]) == ["sub-01", "sub-a+b"]
    with pytest.raises(InputError, match="Did you mean 01") as error:
        find(tmp_path, participant_label=("1",))
    assert error.value.status == Exit.EMPTY_SELECTION


def test_invalid_datasets(tmp_path):
    with pytest.raises(InputError, match="no sub-"):
        find(tmp_path)
    (tmp_path / "sub-002_S_0001").mkdir()
    with pytest.raises(InputError, match=r"underscores.*sub-002S0001") as error:
        find(tmp_path)
    assert error.value.status == Exit.INVALID_DATASET


def test_session_that_only_some_have(tmp_path):
    add(tmp_path, "sub-01_ses-M000", "sub-01_ses-M012", "sub-02_ses-M000")
    expected = [Scan("01", "M012")], ["sub-02: no session M012"]

    assert find(tmp_path, session_label=("ses-M012",)) == expected
    assert (
        select(find(tmp_path)[0], Sources(bids_dir=tmp_path, output_dir=tmp_path / "out", session_label=("M012",)))
        == expected
    )
    with pytest.raises(InputError, match="Did you mean M012"):
        find(tmp_path, session_label=("M12",))


@given(st.permutations(["baseline", "6mo", "M00", "M6", "M012", "M108"]))
def test_sessions_are_ordered_by_number(sessions):
    ordered = in_order(parse_id(f"sub-01_ses-{session}") for session in sessions)
    assert [scan.session for scan in ordered] == ["baseline", "M00", "6mo", "M6", "M012", "M108"]


@pytest.mark.parametrize("with_image", [True, False])
def test_sidecars_are_inherited(tmp_path, with_image):
    own = add(tmp_path, "sub-01_ses-A_acq-x", ending="_T1w.json", content='{"c": "own"}')
    if with_image:
        add(tmp_path, "sub-01_ses-A_acq-x")
    (tmp_path / "T1w.json").write_text('{"a": "root", "b": "root", "c": "root", "d": "root"}')
    (tmp_path / "acq-x_T1w.json").write_text('{"d": "acquisition"}')
    (tmp_path / "acq-y_T1w.json").write_text('{"a": "other"}')
    (tmp_path / "sub-01/sub-01_T1w.json").write_text('{"b": "person", "c": "person"}')

    assert t1w_metadata(tmp_path, Scan("01", "A")) == {"a": "root", "b": "person", "c": "own", "d": "acquisition"}
    assert set(t1w_metadata(tmp_path, Scan("elsewhere")).values()) == {"root"}
    own.write_text("{,}")
    with pytest.raises(InputError, match=own.name):
        t1w_metadata(tmp_path, Scan("01", "A"))


@pytest.mark.parametrize(
    ("name", "count", "last"),
    [
        ("ds000030", 3, ["sub-10189"]),
        ("ds000221", 4, ["sub-010025_ses-02_acq-mprage"]),
        ("ds003416", 9, ["sub-cIs1_ses-s1Ax2_acq-r10x10x10"]),
        ("ds004173", 3, ["sub-000149_acq-standard"]),
        ("ds004856", 14, ["sub-1245_ses-wave3_acq-MPRAGE_run-1", "sub-1245_ses-wave3_acq-MPRAGE_run-2"]),
        ("synthetic", 4, ["sub-02_ses-02"]),
    ],
)
def test_real_trees(real_data, name, count, last):
    scans, skipped = find(real_data / "bids/skeletons" / name)
    assert (len(scans), stems(scans[-1:]), skipped) == (count, last, [])
