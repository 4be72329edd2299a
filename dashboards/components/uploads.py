"""Uploaded images. The worker decodes each, and it is stored only in the uploader's session."""

from base64 import b64decode, b64encode
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import streamlit as st

from dashboards.markup import render_note, show_html
from dashboards.session import Session
from dashboards.workers.polling import poll_model_task
from interp.serving import MAX_UPLOAD_MEGABYTES
from sae.images import SUFFIXES

UPLOAD_ID = "upload"
"""The value of the `id` parameter for an uploaded image."""


@dataclass(frozen=True)
class UploadedImage:
    name: str
    webp: bytes
    embedding: np.ndarray
    codes: pd.DataFrame

    @property
    def reference(self) -> dict[str, Any]:
        """The reference by which a worker request identifies the image."""
        return {"image_id": UPLOAD_ID, "files": [], "data": b64encode(self.webp).decode()}


def show_uploader() -> None:
    """Show the file input. After an upload, the `id` parameter is `UPLOAD_ID`."""
    st.file_uploader(
        f"Upload a picture of up to {MAX_UPLOAD_MEGABYTES} MB. It is not added to the workspace.",
        sorted(SUFFIXES),
        key="uploader",
        on_change=_store_upload,
        max_upload_size=MAX_UPLOAD_MEGABYTES,
    )


def _store_upload() -> None:
    if file := st.session_state["uploader"]:
        st.session_state[UPLOAD_ID] = (file.name, file.getvalue())
        st.query_params["id"] = UPLOAD_ID


def load_upload(session: Session) -> UploadedImage | None:
    """Return the session's upload, or None while the page shows progress or the reason that there is none."""
    if UPLOAD_ID not in st.session_state:
        show_html(render_note("An uploaded picture is kept only until its tab is closed or reloaded. Upload it again."))
        return None
    name, file_bytes = st.session_state[UPLOAD_ID]
    if len(file_bytes) > MAX_UPLOAD_MEGABYTES * 2**20:
        show_html(render_note(f"This file is over {MAX_UPLOAD_MEGABYTES} MB. Upload a smaller one."))
        return None
    key = (hash(file_bytes), name, session.status.dictionary)
    if st.session_state.get("upload-key") != key:
        encoding_reply = poll_model_task(
            session, "encode_upload", "Reading the picture", data=b64encode(file_bytes).decode()
        )
        if encoding_reply is None:
            return None
        codes = pd.DataFrame(encoding_reply["codes"]).astype({"concept": "int64", "activation": "float32"})
        new_upload = UploadedImage(
            name, b64decode(encoding_reply["data"]), np.array(encoding_reply["embedding"], np.float32), codes
        )
        st.session_state.update({"upload-key": key, "upload-read": new_upload})
    upload: UploadedImage = st.session_state["upload-read"]
    return upload
