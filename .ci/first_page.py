"""Request the first page of a running `louvre serve` over its WebSocket; exit with an error if the page fails."""

import sys

from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg
from websockets.sync.client import connect

host = f"127.0.0.1:{sys.argv[1]}"
request = BackMsg()
request.rerun_script.SetInParent()
html = ""
with connect(
    f"ws://{host}/_stcore/stream", origin=f"http://{host}", subprotocols=["streamlit"], max_size=None
) as websocket:
    websocket.send(request.SerializeToString())
    while not (message := ForwardMsg.FromString(websocket.recv())).HasField("script_finished"):
        if message.delta.new_element.HasField("exception"):
            sys.exit(message.delta.new_element.exception.message)
        html += message.delta.new_element.html.body
if "data:image/webp" not in html:
    sys.exit("The first page contains no WebP image.")
