"""The ASGI application that `louvre serve` runs: the pages behind the request filter."""

from pathlib import Path

import streamlit as st
from starlette.middleware import Middleware

from dashboards.request_filter import RequestFilter
from dashboards.server_options import parse_server_options

app = st.App(Path(__file__).with_name("app.py"), middleware=[Middleware(RequestFilter, parse_server_options())])
