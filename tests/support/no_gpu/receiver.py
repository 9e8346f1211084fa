"""A server of a tiny model that takes full weights as vLLM does, and fails when it is told to.

`tests/distributed/test_vllm_transfer.py` has vLLM itself do the receiving. This one starts at once.
"""

import base64
import contextlib
import ctypes
import hashlib
import json
import pickle
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from forkgym.harness.backends.gpu_sync import nccl
from tests.support import no_gpu


class Receiver:
    def __init__(self, base, backend=None, *, dtype="float32", workers=1, host="127.0.0.1"):
        self.base, self.backend, self.dtype, self.workers = base, backend, dtype, workers
        self.host = host
        self.device = "cuda"
        self.root = ""
        """The path that all its routes are below."""
        self.calls = []
        """Each route that was posted to, with its query."""
        self.received_dtypes = set()
        self.groups = []
        """The size of each NCCL group that it has joined."""
        self.ignores = lambda name: False
        self.before = lambda route: None
        """Called before each route's work, to inject a fault."""
        self.members = []
        self.restart()

    def restart(self):
        self.model = AutoModelForCausalLM.from_pretrained(self.base).requires_grad_(False)
        self.label, self.is_updating, self.is_dead = "default", False, False
        self._leave_group()

    def die(self):
        self.is_dead = True
        self._leave_group()

    def _leave_group(self):
        for member in self.members:
            nccl.load_library().ncclCommAbort(member)
        self.members = []

    def page(self, route):
        transfer = self.backend and {"backend": self.backend}
        config = {"model_config": {"dtype": f"torch.{self.dtype}"}}
        config["device_config"] = {"device": self.device}
        return {
            "/health": {},
            "/v1/models": {"data": [{"id": "m", "root": self.base, "max_model_len": 2048}]},
            "/weight_info": {"weight_version": self.label},
            "/get_world_size": {"world_size": self.workers},
            "/server_info": {"vllm_config": config | {"weight_transfer_config": transfer}},
        }.get(route)

    def post(self, route, query, body):
        match route:
            case "/v1/completions":
                return self._complete(body)
            case "/update_weight_version":
                self.label = body["new_version"]
            case "/sleep" if query["level"] == "2":
                for weight in self.model.parameters():
                    weight.fill_(torch.nan)
            case "/collective_rpc":
                for file in Path(body["kwargs"]["weights_path"]).glob("*.safetensors"):
                    self._load(load_file(file))
            case "/init_weight_transfer_engine" if self.backend == "nccl":
                self._join(body["init_info"])
            case "/shutdown_weight_transfer_engine":
                assert not self.is_updating
                self._leave_group()
            case "/start_weight_update" | "/finish_weight_update":
                assert self.is_updating == (route == "/finish_weight_update")
                self.is_updating = not self.is_updating
            case "/update_weights":
                assert self.is_updating
                self._load(self._receive(body["update_info"]))
            case "/weight_checker":
                weights = self.model.named_parameters()
                sums = {name: hashlib.sha256(w.numpy()).hexdigest() for name, w in weights}
                return {"checksums": sums}
        return {"success": True}

    def _join(self, info):
        library = nccl.load_library()
        unique_id = nccl.UniqueId.from_buffer_copy(base64.b64decode(info["nccl_unique_id_b64"]))
        self.groups.append(size := info["world_size"])
        self.members = [ctypes.c_void_p() for _ in range(self.workers)]
        for rank, member in enumerate(self.members, info["rank_offset"]):
            assert not library.ncclCommInitRank(ctypes.byref(member), size, unique_id, rank)
        self._on_all_workers(library.ncclAllReduce, torch.zeros(1))

    def _on_all_workers(self, collective, tensor):
        assert self.members, "NCCL weight transfer not initialized."
        address, kind, statuses = tensor.data_ptr(), nccl.DTYPES[tensor.dtype], []

        def work(member):
            statuses.append(collective(address, address, tensor.numel(), kind, 0, member, None))

        threads = [threading.Thread(target=work, args=(m,), daemon=True) for m in self.members]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert not any(statuses)
        return tensor

    def _receive(self, info):
        if self.backend == "ipc":
            handles = pickle.loads(base64.b64decode(info["ipc_handles_pickled"]))
            tensors = [no_gpu.rebuild(*handle["the one card"]) for handle in handles]
        else:
            broadcast = nccl.load_library().ncclBroadcast
            tensors = [
                self._on_all_workers(broadcast, torch.empty(shape, dtype=getattr(torch, dtype)))
                for shape, dtype in zip(info["shapes"], info["dtype_names"], strict=True)
            ]
        return dict(zip(info["names"], tensors, strict=True))

    def _load(self, tensors):
        for name, tensor in tensors.items():
            self.received_dtypes.add(tensor.dtype)
            if not self.ignores(name):
                self.model.get_parameter(name).copy_(tensor)

    def _complete(self, body):
        rng, ids, logprobs = torch.Generator().manual_seed(body["seed"]), [], []
        for _ in range(1 if body["stop"] else body["max_tokens"]):
            scores = self.model(torch.tensor([body["prompt"] + ids])).logits[0, -1].log_softmax(0)
            sampled = scores.exp().multinomial(1, generator=rng)
            ids.append(int(sampled if body["temperature"] else scores.argmax()))
            logprobs.append(scores[ids[-1]].item())
        choice = {"token_ids": ids, "logprobs": {"token_logprobs": logprobs}}
        return {"choices": [choice | {"finish_reason": "stop"}]}


class NoSuchRouteError(Exception):
    """Raised by `Receiver.before`, it makes the server answer as one that lacks the route."""


@contextlib.contextmanager
def serving(receiver):
    """Yield the receiver's `base_url`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            page = receiver.page(urlsplit(self.path).path.removeprefix(receiver.root))
            self._answer(404 if page is None else 200, page)

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"] or 0)) or "{}")
            url = urlsplit(self.path.removeprefix(receiver.root))
            receiver.calls.append(self.path)
            try:
                receiver.before(url.path)
                assert not receiver.is_dead
                self._answer(200, receiver.post(url.path, dict(parse_qsl(url.query)), body))
            except NoSuchRouteError:
                self._answer(404, {})
            except AssertionError as error:
                self._answer(500, {"error": {"message": str(error)}})

        def _answer(self, status, reply):
            with contextlib.suppress(ConnectionError):
                self.send_response(503 if receiver.is_dead else status)
                self.send_header("content-type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://{receiver.host}:{server.server_port}{receiver.root}/v1"
        finally:
            server.shutdown()
            receiver.die()
