import feedline.gluon
from docstrings import check_described, check_examples, make_data, public


def test_they_describe_the_arguments_and_their_examples_run(tmp_path, monkeypatch, server):
    monkeypatch.setenv("FEEDLINE_ADDRESS", server.address)
    make_data(monkeypatch, tmp_path, "shapes")
    for kind in public(feedline.gluon):
        check_described(kind)
        check_examples(kind)
