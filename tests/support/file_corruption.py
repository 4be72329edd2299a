"""Corrupting, truncating and deleting a workspace's files."""

import random


def flip_bit(path, seed=0):
    """Flip one bit in the second half of `path`: past any header, where a parser is least likely to notice."""
    data = bytearray(path.read_bytes())
    data[random.Random(seed).randrange(len(data) // 2, len(data))] ^= 0x04
    path.write_bytes(data)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-1])


def delete_file(path):
    path.unlink()


CORRUPTIONS = (flip_bit, truncate_file, delete_file)


def list_files(workspace, pattern):
    return sorted(path for path in workspace.path.glob(pattern) if path.is_file() and path.name[0] != ".")


def list_embedding_files(workspace):
    return [workspace._store.get_shard(name).embeddings_path for name in workspace._store.read_manifest().shards]


def get_relative_path(workspace, path):
    return path.relative_to(workspace.path).as_posix()
