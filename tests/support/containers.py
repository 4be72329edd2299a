"""Small test images, and archives and Parquet files in the layouts of the tools that write them."""

import io
import json
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from interp.corpus.directory_scan import compute_image_id


def create_image_bytes(seed, image_format="PNG", **options):
    blocks = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(blocks).resize((64, 48)).save(buffer, image_format, **options)
    return buffer.getvalue()


def compute_image_ids(files):
    return {path: compute_image_id(data) for path, data in files.items()}


def write_directory(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def create_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def create_tar(files, compression=""):
    """Return a tar archive of `files`: a dictionary, or `(name, data)` pairs in order to repeat a name."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:" + compression.replace("zst", "")) as archive:
        for name, data in files.items() if isinstance(files, dict) else files:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return pa.compress(buffer.getvalue(), "zstd", asbytes=True) if compression == "zst" else buffer.getvalue()


def create_parquet(columns, metadata=None, **options):
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns, metadata=metadata), buffer, **options)
    return buffer.getvalue()


def create_hub_parquet(images, labels=None, **columns):
    """Return Parquet bytes as `datasets` writes them. `labels` maps each ClassLabel column to its class names."""
    features = {"image": {"_type": "Image"}}
    features |= {name: {"names": names, "_type": "ClassLabel"} for name, names in (labels or {}).items()}
    cells = [{"bytes": data, "path": name} for name, data in images.items()]
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    return create_parquet({"image": cells, **columns}, metadata, row_group_size=2)


def create_img2dataset_shard(seeds, output_format="webdataset", shard_name="00000"):
    """Return the files of one img2dataset shard, with one row per entry of `seeds`. None is a failed download."""
    rows, members = [], {}
    for index, seed in enumerate(seeds):
        key, has_failed = f"{shard_name}{index:04}", seed is None
        failure_fields = {"status": "failed_to_download", "error_message": "HTTP Error 404"} if has_failed else {}
        rows.append({"caption": f"scene {seed}", "url": f"u/{seed}", "key": key, "status": "success"})
        rows[-1] |= {"error_message": None, "width": None if has_failed else 64, "exif": "{}"} | failure_fields
        if not has_failed:
            members |= {f"{key}.jpg": create_image_bytes(seed, "JPEG"), f"{key}.json": json.dumps(rows[-1]).encode()}
            members[f"{key}.txt"] = rows[-1]["caption"].encode()
    files = {f"{shard_name}.parquet": create_parquet({name: [row[name] for row in rows] for name in rows[0]})}
    files[f"{shard_name}_stats.json"] = b"{}"
    if output_format == "files":
        return files | {f"{shard_name}/{name}": data for name, data in members.items()}
    return files | {f"{shard_name}.tar": create_tar(members)}


def read_column_by_path(workspace, name):
    return workspace.read().images.set_index("path")[name].to_dict()
