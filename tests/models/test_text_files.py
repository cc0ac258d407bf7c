"""Vocabularies and logs as an editor or a spreadsheet leaves them."""

import pytest

from lamella import callbacks, layers


@pytest.mark.parametrize(
    ("text", "message"),
    [("the\ncat \n", "line 2 of the file='cat '"), ("the\n   \n", "line 2 of the file"), ("", "at least one token")],
)
def test_a_vocabulary_file_with_stray_spaces_or_no_token_is_refused(text, message, tmp_path):
    (path := tmp_path / "words.txt").write_text(text)
    with pytest.raises(ValueError, match=message):
        layers.StringLookup(vocabulary=path)


def test_spaces_that_are_meant_or_harmless_are_taken(tmp_path):
    (path := tmp_path / "words.txt").write_text("a\n \n the\n")
    assert layers.StringLookup(vocabulary=path).get_vocabulary(False) == ["a", " ", " the"]
    path.write_text("40 \n7\n   \n")
    assert layers.IntegerLookup(vocabulary=path).get_vocabulary(False) == [40, 7]


@pytest.mark.parametrize("text", ["epoch, loss\n0,1.5\n", " epoch ,loss \n0,1.5\n", "epoch,loss\n0,1.5\n   \n,\n"])
def test_a_log_keeps_its_columns_and_gains_no_rows(text, tmp_path):
    (path := tmp_path / "log.csv").write_text(text)
    (logger := callbacks.CSVLogger(path, append=True)).on_train_begin()
    logger.on_epoch_end(1, {"loss": 0.5})
    assert path.read_text() == "epoch,loss\n0,1.5\n1,0.5\n"
