"""Servers on loopback: SeaweedFS for S3, a proxy that injects faults, a web server, and a stand-in for Google's."""

import json
import os
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from hashlib import md5
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import parse_qs, unquote, urlsplit

KEY, SECRET = "AKIDOFTHETESTS", "secret/of+theTests"
HOST = "127.0.0.1"


def environment(port):
    """The variables that give tensorstore its credentials and endpoints, so that it looks for none elsewhere."""
    server = f"http://{HOST}:{port}"
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": server,
        "AWS_ENDPOINT_URL_S3": server,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": server,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_CONFIG_FILE": os.devnull,
        "TENSORSTORE_GCS_HTTP_URL": server,
        "GCE_METADATA_ROOT": f"{HOST}:{port}",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "token-of-the-tests",
        "no_proxy": "*",
    }


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.command, self.path))
        time.sleep(self.server.latency)
        fault = self.server.fault(self.command, self.path)
        if fault and isinstance(fault, int):  # As real servers do, it quotes the request.
            status, headers, body = fault, {}, f"<Error>{self.path} {self.headers}</Error>".encode()
        else:
            status, headers, body = self.server.respond(self)
        self.close_connection = fault in ("drop", "truncate")
        if fault != "drop":
            self.send_response_only(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body[: len(body) // 2] if fault == "truncate" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer


class Server(ThreadingHTTPServer):
    """`respond(request)` gives status, headers and body. `fault(method, path)` may give a status, drop or truncate."""

    request_queue_size = 256

    def __init__(self, respond, tls=None):
        super().__init__((HOST, 0), _Handler)
        self.socket = tls.wrap_socket(self.socket, server_side=True) if tls else self.socket
        self.respond, self.port = respond, self.server_address[1]
        self.reset()
        Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def server_bind(self):
        self.socket.bind(self.server_address)  # Without the look-up of the host's name.
        self.server_address = self.socket.getsockname()

    def reset(self):
        self.seen, self.latency, self.fault = [], 0, lambda *_: None

    def handle_error(self, *_):
        """A client may hang up."""

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()


def forwarding(port):
    """Respond as a proxy for another server on loopback."""

    def respond(request):
        connection = HTTPConnection(HOST, port)
        connection.request(request.command, request.path, request.body, dict(request.headers))
        reply = connection.getresponse()
        body, headers = reply.read(), {k: v for k, v in reply.getheaders() if k != "Transfer-Encoding"}
        connection.close()
        return reply.status, headers, body

    return respond


def _ranged(request, body, headers):
    if not (wanted := request.headers.get("Range")):
        return 200, headers, body
    first, last = wanted.removeprefix("bytes=").split("-")
    start, stop = (int(first), int(last or len(body) - 1) + 1) if first else (len(body) - int(last), len(body))
    return 206, headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(body)}"}, body[start:stop]


def serving(folder, is_allowed=lambda request: True, missing=404):
    """Respond as a web server with the files in a folder."""

    def respond(request):
        file = folder / unquote(urlsplit(request.path).path).lstrip("/")
        if not (is_allowed(request) and file.is_file()):
            return missing if is_allowed(request) else 403, {}, b""
        body = file.read_bytes()
        return _ranged(request, body, {"ETag": f'"{md5(body).hexdigest()}"'})

    return respond


def google_storage(objects):
    """Respond as one bucket of Google's JSON API, with a dict of contents by name."""

    def described(name):
        generation = str(int(md5(objects[name]).hexdigest()[:12], 16))
        return {"name": name, "generation": generation, "size": str(len(objects[name]))}

    def respond(request):
        url = urlsplit(request.path)
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        name = query.get("name") or unquote(url.path.partition("/o/")[2])
        generation = described(name)["generation"] if name in objects else "0"
        if query.get("ifGenerationMatch", generation) != generation:
            return 412, {}, b""
        if request.command == "POST":
            objects[name] = request.body
            return 200, {}, json.dumps(described(name)).encode()
        if url.path.endswith("/o"):
            names = [
                each for each in sorted(objects) if query.get("startOffset", "") <= each < query.get("endOffset", "~")
            ]
            return 200, {}, json.dumps({"items": list(map(described, names))}).encode()
        if name not in objects:
            return 404, {}, b""
        if request.command == "DELETE":
            del objects[name]
            return 204, {}, b""
        return _ranged(request, objects[name], {"x-goog-generation": generation})

    return respond


@contextmanager
def seaweed(folder):
    """Run SeaweedFS with the buckets `private` and `public`, and yield its S3 port."""
    owner = {"name": "owner", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    anyone = {"name": "anonymous", "actions": ["Read:public", "List:public"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [owner, anyone]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    with ExitStack() as stack:
        ports = {name: stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for name in names}
    flags = {"dir": ".", "ip": HOST, "ip.bind": HOST, "master.telemetry": "false", "s3.config": "s3.json", **ports}
    flags |= {"s3.port.iceberg": 0, "master.volumeSizeLimitMB": 1024, "volume.max": 100, "volume.minFreeSpace": 0}
    flags |= {"filer.localSocket": "filer.sock", "s3.localSocket": "s3.sock", "master.raftHashicorp": "true"}
    words = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
    own = {"PATH": os.environ["PATH"], "HOME": str(folder), "TMPDIR": str(folder)}
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(words, cwd=folder, env=own, stdout=log, stderr=log) as weed,
    ):
        try:
            for bucket in ("private", "public"):
                _until_served(weed, ports["filer.port"], "POST", f"/buckets/{bucket}/")
            _until_served(weed, ports["s3.port"], "GET", "/public")
            yield ports["s3.port"]
        finally:
            weed.kill()


def _until_served(process, port, method, path):
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            (connection := HTTPConnection(HOST, port, timeout=60)).request(method, path)
            if connection.getresponse().status < 300:
                return
        time.sleep(0.2)
    raise RuntimeError(f"SeaweedFS does not answer {method} {path}")
