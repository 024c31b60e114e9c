import numpy as np
import pytest
from sklearn.datasets import load_svmlight_file

import feedline as fl
from direct import make, reader_of
from feedline.torch import DataLoader
from support import shared


def dense(root, data, **options):
    (root / "a.svm").write_bytes(data.encode())
    got, _ = make(fl.sources.LibSVM(root / "a.svm", **options))
    return got["features"].to_scipy().toarray().tolist(), got["label"].tolist()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("name", ["heart_scale", "agaricus.txt.test"])
def test_values_are_scikit_learns_in_scipy_and_torch(load, name):
    features, labels = load_svmlight_file(shared(f"libsvm/{name}"), dtype=np.float32)
    pipeline = fl.Pipeline(fl.sources.LibSVM(shared(f"libsvm/{name}")))
    loaders = [load(pipeline, 16, kind=kind, address=None) for kind in (fl.Loader, DataLoader)]
    for batch, tensors in zip(*loaders, strict=True):
        expected = features[batch.ids].toarray()
        np.testing.assert_array_equal(batch["features"].to_scipy().toarray(), expected)
        np.testing.assert_array_equal(tensors["features"].to_dense(), expected)
        np.testing.assert_array_equal(batch["label"], labels[batch.ids])


@pytest.mark.parametrize(
    "data",
    [
        "1 1:2 3:0.5\n-1\n",
        "\ufeff+1\t1:2.0  3:5e-1 \r\n\r\n-1 \r\n",
        "# a title\n1 qid:7 0:2 2:.5 # a note\n-1.0 qid:7",
    ],
)
def test_a_file_as_people_save_it(tmp_path, data):
    assert dense(tmp_path, data) == ([[2, 0, 0.5], [0, 0, 0]], [1, -1])


def test_the_columns_can_be_stated(tmp_path):
    assert dense(tmp_path, "0.5 1:2", num_features=3, zero_based=True) == ([[0, 2, 0]], [0.5])


@pytest.mark.parametrize(
    "line", ["1:2 3:4", "1 2:1 1:1", "1 1:1 1:1", "1 1:0,5", "1,x 1:1", "1 7", "1 -1:1", "1 9:1"]
)
def test_a_malformed_line_is_an_error_with_its_number(tmp_path, line):
    with pytest.raises(fl.DataError, match=r"a\.svm, line 3"):
        dense(tmp_path, f"1 1:1\n\n{line}\n1 1:1\n", num_features=5)


def test_several_labels_are_scikit_learns(tmp_path):
    (path := tmp_path / "a.svm").write_text("7,3 1:0.5\n2 qid:4 2:1\n 1:3\n")
    _, theirs = load_svmlight_file(str(path), multilabel=True)
    labels = make(source := fl.sources.LibSVM(path))[0]["label"]
    assert (labels.values.dtype, [tuple(each) for each in labels]) == (np.int64, theirs)
    assert not reader_of(source).info.warnings


def test_query_ids_are_scikit_learns(tmp_path):
    (path := tmp_path / "a.svm").write_text("1 qid:4 1:1\n0 qid:9 2:1\n")
    source = fl.sources.LibSVM(path, query_id=True)
    assert list(make(source)[0]["qid"]) == list(load_svmlight_file(str(path), query_id=True)[2])
    path.write_text("1 qid:4 1:1\n0 2:1\n")
    with pytest.raises(fl.DataError, match="line 2: it has no qid"):
        make(source)


def test_a_lone_return_is_white_space(tmp_path):
    assert dense(tmp_path, "1 1:2\r 2:3\n-1\n") == ([[2, 3], [0, 0]], [1, -1])


def test_a_width_needs_a_first_index_where_the_file_does_not_show_it(tmp_path):
    with pytest.raises(fl.SpecError, match=r"neither index 0 nor 1.*zero_based="):
        dense(tmp_path, "1 2:5", num_features=3)
    assert dense(tmp_path, "1 2:5", num_features=3, zero_based=False)[0] == [[0, 5, 0]]
    assert dense(tmp_path, "1 2:5", num_features=2)[0] == [[0, 5]]
