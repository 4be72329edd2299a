"""Pages that read a corrupt or missing file."""

import pytest

from tests.support.file_corruption import delete_file, flip_bit, list_files, truncate_file


@pytest.mark.parametrize(
    ("pattern", "corrupt_file", "page"),
    [
        ("shards/*.parquet", delete_file, "concepts"),
        ("*/*/profiles.parquet", truncate_file, "artists"),
        ("*/*/by-concept/*", flip_bit, "concept"),
        ("*/*/*.json", truncate_file, "overview"),
    ],
)
def test_page_with_corrupt_file_suggests_verify(open_page, workspace_copy, pattern, corrupt_file, page):
    corrupt_file(list_files(workspace_copy, pattern)[0])
    app = open_page(workspace_copy, page)
    assert app.error and app.text[-1].value.endswith("`louvre status --verify` says what to do.")
