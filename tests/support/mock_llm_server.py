"""A loopback server that implements the Gemini and OpenAI HTTP APIs, tracks the billed cost and injects faults.

The `server` fixture provides one. Its `answer` attribute maps a `RecordedCall` to the reply's JSON, by default a label.
Its `fault` attribute maps a `RecordedCall` to one of `FAULTS`, a `RawResponse` or None. `calls` records every request.
"""

import base64
import json
import re
import socket
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MOCK_API_KEY = "test-key-0123456789abcdef"
MOCK_MODEL = "gemini-3.5-flash-lite"
TOKEN_PRICES = (0.30, 2.50)
REPLY_TOKEN_COUNTS = (1500, 100, 20)
"""The input, output and thinking token counts of every reply."""
COST_PER_CALL = (REPLY_TOKEN_COUNTS[0] * TOKEN_PRICES[0] + sum(REPLY_TOKEN_COUNTS[1:]) * TOKEN_PRICES[1]) / 1e6
UNBILLED_FAULTS = ("minute", "daily", "500", "503", "400")
"""Faults that are not billed."""
FAULTS = (*UNBILLED_FAULTS, "timeout", "hang up", "html", "blocked", "stopped", "cut", "prose", "wrong id", "no usage")
"""A batch's line can also be "missing"."""


@dataclass
class RawResponse:
    """An HTTP response that the server sends unchanged."""

    body: object
    code: int = 200
    headers: dict = field(default_factory=dict)


def make_error_response(status_code, message, **fields):
    return RawResponse({"error": {"code": status_code, "message": message} | fields}, status_code)


def make_gemini_finish_response(finish_reason):
    return RawResponse({"candidates": [{"finishReason": finish_reason}]})


BILLING_RESPONSES = [
    ("gemini", make_error_response(429, message, status="RESOURCE_EXHAUSTED"))
    for message in ("Your project has exceeded its monthly spending cap.", "Your prepayment credits are depleted.")
] + [
    ("openai", make_error_response(429, "Check your plan.", code=code, type="insufficient_quota"))
    for code in ("credit_balance_exhausted", "project_spend_limit_exceeded")
]
"""Each provider's responses to an account without funds."""
OPENROUTER_MODERATION_RESPONSE = make_error_response(403, "Input was rejected.", metadata={"reasons": ["sexual"]})
OPENROUTER_RATE_LIMIT_RESPONSE = RawResponse({"error": {"code": 429, "message": "Rate limited upstream."}})
LLAMA_CPP_NO_VISION_RESPONSE = make_error_response(500, "image input is not supported - hint: provide the mmproj")


@dataclass
class RecordedCall:
    prompt: str
    image: bytes | None
    body: dict
    batch: bool = False
    fault: str | RawResponse | None = None
    headers: dict = field(default_factory=dict)
    time: float = field(default_factory=time.monotonic)

    @property
    def concept(self):
        match = re.search(r"Concept id: (\d+)", self.prompt)
        return int(match[1]) if match else None


def make_label_reply(call):
    return {
        "concept_id": call.concept,
        "name": f"look {call.concept}",
        "description": f"They share look {call.concept}.",
        "category": "light",
        "kind": "aesthetic",
    }


class MockLlmServer(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 512

    def __init__(self, *, latency=0.0, record_payloads=True):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answer, self.fault = make_label_reply, lambda call: None
        self.latency, self.delay, self.stall_seconds, self.record_payloads = latency, 0.01, 1.0, record_payloads
        self.calls, self.in_flight, self.max_in_flight = [], 0, 0
        self.files, self.batches = {}, []
        self.batch_state = lambda batch: "SUCCEEDED"
        self.batch_fault = lambda: None
        """Called on each batch creation. Returns None, "minute", or "lost" to create the batch and then return 503."""
        self.inline = False
        self.unsupported_parameters = {}
        """The HTTP 400 message for each parameter that the chat completions endpoint rejects."""
        self.content_field = "content"
        """The field of a chat completion's message that holds the reply. LM Studio can use "reasoning_content"."""
        self.lock, self._connections = threading.Lock(), set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Ignore connection errors: tests kill clients and let them time out on purpose."""

    def process_request(self, request, client_address):
        self._connections.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request):
        super().shutdown_request(request)
        self._connections.discard(request)

    def drain_connections(self):
        """Block until all requests that a killed client had sent are processed."""
        with socket.create_connection(self.server_address) as sentinel_connection:  # Connections are accepted in order.
            sentinel_connection.shutdown(socket.SHUT_WR)
            sentinel_connection.recv(1)
        while self._connections:
            time.sleep(0.01)

    def get_api_options(self, provider):
        return {"provider": provider, "model": MOCK_MODEL, "base_url": self.url}

    def get_cli_flags(self, provider):
        return ["--provider", provider, "--model", MOCK_MODEL, "--base-url", self.url]

    @property
    def bill(self):
        return sum(COST_PER_CALL / (1 + call.batch) for call in self.calls if call.fault not in UNBILLED_FAULTS)

    def record_call(self, prompt, image, body, batch=False):
        call = RecordedCall(prompt, image, body, batch)
        with self.lock:
            call.fault = self.fault(call)
            self.calls.append(call if self.record_payloads else RecordedCall("", None, {}))
        return call

    def build_reply_text(self, call):
        answer = self.answer(call)
        if call.fault == "wrong id":
            answer["concept_id"] += 1
        text = answer if isinstance(answer, str) else json.dumps(answer)
        if call.batch and "responseJsonSchema" in call.body["generationConfig"]:
            return json.dumps({"properties": answer})  # The Batch API is reported to mishandle that field.
        return {"cut": text[: len(text) // 2], "prose": "I would rather describe it in words."}.get(call.fault, text)

    def record_gemini_call(self, body, batch=False):
        parts = body["contents"][0]["parts"]
        encoded_images = [part["inlineData"]["data"] for part in parts if "inlineData" in part]
        image = (
            base64.urlsafe_b64decode(encoded_images[0].replace("+", "-").replace("/", "_")) if encoded_images else None
        )
        return self.record_call("".join(part.get("text", "") for part in parts), image, body, batch)

    def build_gemini_reply(self, call):
        names = ("promptTokenCount", "candidatesTokenCount", "thoughtsTokenCount")
        reply = {"modelVersion": f"{MOCK_MODEL}-007", "newField": 1}
        if call.fault != "no usage":
            reply["usageMetadata"] = dict(zip(names, REPLY_TOKEN_COUNTS, strict=True))
        if call.fault == "blocked":
            return reply | {"promptFeedback": {"blockReason": "OTHER"}}
        if call.fault == "stopped":
            return reply | {"candidates": [{"finishReason": "IMAGE_SAFETY"}]}
        content = {"role": "model", "parts": [{"text": self.build_reply_text(call), "thoughtSignature": "+/+/AQ=="}]}
        finish_reason = "MAX_TOKENS" if call.fault == "cut" else "STOP"
        return reply | {"candidates": [{"content": content, "finishReason": finish_reason}]}

    def build_openai_reply(self, call):
        message = {"role": "assistant", "content": ""} | {self.content_field: self.build_reply_text(call)}
        if call.fault in ("blocked", "stopped"):
            message |= {"content": None, "refusal": "I can't help with that." if call.fault == "stopped" else None}
        finish_reason = {"cut": "length", "blocked": "content_filter"}.get(call.fault, "stop")
        reply = {"id": "1", "object": "chat.completion", "created": 0, "model": f"{MOCK_MODEL}-007"}
        if call.fault != "no usage":
            reply["usage"] = {
                "prompt_tokens": REPLY_TOKEN_COUNTS[0],
                "completion_tokens": sum(REPLY_TOKEN_COUNTS[1:]),
                "total_tokens": sum(REPLY_TOKEN_COUNTS),
            }
        return reply | {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]}

    def create_batch(self, spec):
        lines = [json.loads(line) for line in self.files[spec["inputConfig"]["fileName"]].splitlines()]
        results = []
        for line in lines:
            assert set(line["request"]) == {"contents", "generationConfig"}
            call = self.record_gemini_call(line["request"], batch=True)
            if call.fault == "500":
                results.append({"key": line["key"], "error": {"code": 13, "message": "Internal error."}})
            elif call.fault != "missing":
                results.append({"key": line["key"], "response": self.build_gemini_reply(call)})
        results.sort(key=lambda row: row["key"])  # Keys are hashes, so this shuffles.
        with self.lock:
            batch = {"name": f"batches/b{len(self.batches)}", "title": spec["displayName"], "results": results}
            self.batches.append(batch | {"size": len(lines)})
            return self.batches[-1]

    def describe_batch(self, batch):
        state = self.batch_state(batch)
        metadata = {"state": f"BATCH_STATE_{state}", "displayName": batch["title"]}
        if state == "SUCCEEDED" and self.inline:
            rows = [row | {"metadata": {"key": row["key"]}} for row in batch["results"]]
            metadata["output"] = {"inlinedResponses": {"inlinedResponses": rows}}
        elif state == "SUCCEEDED":
            metadata["output"] = {"responsesFile": f"files/{batch['name'].split('/')[1]}"}
        error = {"error": {"code": 3, "message": "The input file is invalid."}} if state == "FAILED" else {}
        return {"name": batch["name"], "metadata": metadata} | error


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def send_body(self, body, code=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(code)
        for name, value in {"content_type": "application/json", "content_length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(data)

    def send_fault(self, fault, is_gemini):
        code = {"minute": 429, "daily": 429, "lost": 503}.get(fault) or int(fault)
        error, headers = {"code": code, "message": f"Fault {fault}."}, {}
        if code == 429 and is_gemini:
            quota = f"GenerateRequests{'PerDay' if fault == 'daily' else 'PerMinute'}PerProjectPerModel"
            type_prefix = "type.googleapis.com/google.rpc"
            error["status"] = "RESOURCE_EXHAUSTED"
            error["details"] = [
                {"@type": f"{type_prefix}.QuotaFailure", "violations": [{"quotaId": "Other"}, {"quotaId": quota}]},
                {"@type": f"{type_prefix}.RetryInfo", "retryDelay": f"{self.server.delay}s"},
            ]
        elif code == 429:
            error["code"] = "insufficient_quota" if fault == "daily" else "rate_limit_exceeded"
            headers["retry_after"] = self.server.delay
        self.send_body({"error": error}, code, **headers)

    def do_POST(self):
        server, data = self.server, self.rfile.read(int(self.headers.get("content-length", 0)))
        is_gemini = "chat/completions" not in self.path
        if self.path.startswith("/uploading/"):
            name = self.path.removeprefix("/uploading/")
            server.files[name] += data
            is_final = "finalize" in self.headers["x-goog-upload-command"]
            return self.send_body({"file": {"name": name}}, x_goog_upload_status="final" if is_final else "active")
        key = self.headers.get("x-goog-api-key") if is_gemini else self.headers["authorization"].removeprefix("Bearer ")
        if key != MOCK_API_KEY:
            server.record_call("", None, {}).fault = "400"
            return self.send_body({"error": {"message": f"API key not valid: {key}"}}, 400 if is_gemini else 401)
        body = json.loads(data)
        if is_gemini and int(self.headers.get("x-server-timeout", 10)) < 10:
            return self.send_body({"error": {"message": "Minimum allowed deadline is 10s."}}, 400)
        for parameter in sorted(server.unsupported_parameters.keys() & body.keys()):
            return self.send_body({"error": {"message": server.unsupported_parameters[parameter]}}, 400)
        if self.path == "/upload/v1beta/files":
            with server.lock:
                name = f"files/in{time.monotonic_ns()}"
                server.files[name] = b""
            return self.send_body({}, x_goog_upload_url=f"{server.url}/uploading/{name}")
        if self.path == f"/v1beta/models/{MOCK_MODEL}:batchGenerateContent":
            fault = server.batch_fault()
            batch = server.create_batch(body["batch"]) if fault in (None, "lost") else None
            return self.send_fault(fault, is_gemini) if fault else self.send_body(server.describe_batch(batch))
        if self.path == f"/v1beta/models/{MOCK_MODEL}:generateContent":
            call = server.record_gemini_call(body)
        elif self.path == "/v1/chat/completions" and body["model"] == MOCK_MODEL:
            parts = body["messages"][0]["content"]
            urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
            image = base64.b64decode(urls[0].removeprefix("data:image/jpeg;base64,"), validate=True) if urls else None
            call = server.record_call("".join(part.get("text", "") for part in parts), image, body)
        else:
            server.record_call("", None, {}).fault = "400"
            return self.send_body({"error": {"message": "No such model."}}, 404)
        call.headers = {name.lower(): value for name, value in self.headers.items()}
        with server.lock:
            server.in_flight += 1
            server.max_in_flight = max(server.max_in_flight, server.in_flight)
        time.sleep(server.stall_seconds if call.fault == "timeout" else server.latency)
        with server.lock:
            server.in_flight -= 1
        if isinstance(call.fault, RawResponse):
            return self.send_body(call.fault.body, call.fault.code, **call.fault.headers)
        if call.fault in UNBILLED_FAULTS:
            return self.send_fault(call.fault, is_gemini)
        if call.fault == "hang up":
            self.close_connection = True
            return None
        if call.fault == "html":
            return self.send_body(b"<html>A proxy's page</html>")
        return self.send_body(server.build_gemini_reply(call) if is_gemini else server.build_openai_reply(call))

    def do_GET(self):
        server, (path, _, query) = self.server, self.path.removeprefix("/v1beta/").partition("?")
        if path == "batches":  # Two batches per page, to exercise pagination. The second page is empty.
            if "pageToken=empty" in query:
                return self.send_body({"nextPageToken": "2"})
            start = int(match[1]) if (match := re.search(r"pageToken=(\d+)", query)) else 0
            page = {"operations": [server.describe_batch(batch) for batch in server.batches[start : start + 2]]}
            next_token = str(start + 2) if start else "empty"
            return self.send_body(page | ({"nextPageToken": next_token} if start + 2 < len(server.batches) else {}))
        batch_index = int(re.search(r"/b(\d+)", path)[1])
        if batch_index >= len(server.batches):
            return self.send_body({"error": {"message": "No such batch."}}, 404)
        if path.startswith("batches/"):
            return self.send_body(server.describe_batch(server.batches[batch_index]))
        return self.send_body(
            "".join(json.dumps(row) + "\n" for row in server.batches[batch_index]["results"]).encode()
        )

    def do_DELETE(self):
        self.server.files.pop(self.path.removeprefix("/v1beta/"), None)
        self.send_body({})
