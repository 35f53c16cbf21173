"""Names on the hub, against a hub of our own that can stall and refuse."""

import hashlib
import http.server
import json
import shutil
import threading
from urllib.parse import unquote, urlsplit

import chex
import pytest
from huggingface_hub import constants

import jaxkv
from jaxkv import models
from jaxkv.models.checkpoint import hub
from tests.llm import tiny
from tests.models.checkpoints import FIXTURES, assert_refused, fixture_model

NAME = "owner/small"
NEEDED = ["additional_chat_templates/tool_use.jinja", "tokenizer.json"]  # Of the tokenizer's files.


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        server.requests.append(path)
        for part, fault in server.faults.items():
            if part in path and fault == "stall":
                return server.closing.wait()
            if part in path:
                return self.reply(fault[0], b"", {"X-Error-Code": fault[1]})
        if NAME not in path:
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        commit = next((old for old in server.history if old in path), server.commit)
        files = server.history.get(commit, server.files)
        if "/resolve/" in path:
            data = files[path.split("/", 5)[5]]
            server.after_download()
            return self.reply(200, data, {"X-Repo-Commit": commit, "ETag": digest(data)})
        listing = [
            {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
            for name, data in files.items()
        ]
        info = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        answer = listing if "/tree/" in path else info
        return self.reply(200, json.dumps(answer).encode(), {})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for header in {**headers, "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {path.name: path.read_bytes() for path in (FIXTURES / "llama3").iterdir()}
    server.files |= {"tokenizer.json": b"{}", "additional_chat_templates/tool_use.jinja": b"tools"}
    server.files |= {"merges.txt": b""}
    server.history, server.after_download = {}, lambda: None
    server.commit, server.faults, server.requests = "a" * 40, {}, []
    server.closing = threading.Event()
    address = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(hub, "_stalled_until", {})
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()


def assert_loads(**options):
    model = models.load(NAME, progress=False, **options)
    chex.assert_trees_all_equal(model, fixture_model("llama3"))


def downloaded(server):
    return {path.split("/", 5)[5] for path in server.requests if "/resolve/" in path}


def test_only_what_is_needed_is_downloaded(server):
    assert models.load_config(NAME, "v2") == fixture_model("llama3").config
    assert downloaded(server) == {"config.json"}
    assert_loads(revision="v2")
    folder = hub.fetch(NAME, hub.TOKENIZER_FILES, "v2")
    assert downloaded(server) == set(server.files) - {"expected.safetensors"}
    assert (folder / "additional_chat_templates/tool_use.jinja").read_text() == "tools"


def test_a_new_commit_is_followed(server):
    hub.fetch(NAME, ["tokenizer.json"])
    server.commit, server.files["tokenizer.json"] = "b" * 40, b"[]"
    assert (hub.fetch(NAME, ["tokenizer.json"]) / "tokenizer.json").read_text() == "[]"


@pytest.mark.parametrize("where", ["/", "/tree/"])
def test_a_cached_model_waits_once_for_a_hub_that_stalls(server, monkeypatch, where):
    assert_loads()
    hub.fetch(NAME, NEEDED)
    server.faults[where] = "stall"
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.3)
    server.requests.clear()
    assert_loads()
    assert (hub.fetch(NAME, hub.TOKENIZER_FILES) / "tokenizer.json").exists()
    assert sum("/revision/" in path for path in server.requests) <= 1


@pytest.mark.parametrize("where", ["/", "/tree/"])
def test_a_model_that_is_not_cached_is_an_error_while_the_hub_stalls(server, monkeypatch, where):
    server.faults[where] = "stall"
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.3)
        assert_refused(NAME, "not fully in the local cache.*timed out")
    server.faults.clear()
    assert_loads()


@pytest.mark.parametrize("knows_what_it_lacks", [True, False])
def test_the_local_cache_serves_offline(server, tmp_path, monkeypatch, knows_what_it_lacks):
    assert_loads()
    hub.fetch(NAME, NEEDED)
    if not knows_what_it_lacks:  # As transformers and older clients leave it.
        for listings in tmp_path.glob("hub/*/trees"):
            shutil.rmtree(listings)
        (tmp_path / "hub").rename(tmp_path / "moved")  # The client remembers listings by path.
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "moved"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_loads()
    assert_loads(revision=server.commit)
    folder = hub.fetch(NAME, hub.TOKENIZER_FILES)
    assert hub.matching(folder, hub.TOKENIZER_FILES) == NEEDED
    assert_refused("owner/other", "owner/other .* cannot be reached")
    next(folder.glob("model-00002-*")).unlink()
    assert_refused(NAME, "not fully in the local cache|lacks model-00002")


@pytest.mark.parametrize(
    ("where", "fault"), [("/resolve/", (401, "GatedRepo")), ("/api/", (503, "Down"))]
)
def test_a_cached_model_outlives_the_means_to_download_it(server, where, fault):
    hub.fetch(NAME, NEEDED)
    server.faults[where] = fault
    assert hub.matching(hub.fetch(NAME, hub.TOKENIZER_FILES), hub.TOKENIZER_FILES) == NEEDED


@pytest.mark.parametrize("lacking", ["generation_config.json", "tokenizer_config.json"])
def test_a_cache_that_lacks_a_file_that_matters_is_refused(server, tmp_path, monkeypatch, lacking):
    server.files = files_of(tmp_path / "model", 0)
    hub.fetch(NAME, sorted(set(server.files) - {lacking}))
    server.faults["/resolve/"] = 403, "GatedRepo"
    with pytest.raises(models.CheckpointError, match="is gated"):
        jaxkv.LLM(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(models.CheckpointError, match=f"not fully in the local cache.*{lacking}"):
        jaxkv.LLM(NAME)


def files_of(folder, version):
    """A checkpoint whose weights, template and settings all tell its version."""
    folder.mkdir()
    tiny.write_checkpoint(folder, version, chat_template=f"version {version}")
    tiny.write_json(folder / "generation_config.json", {"presence_penalty": version})
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def first_model(server, tmp_path):
    """The branch moves on from this model as soon as one file has been downloaded."""
    server.files, later = files_of(tmp_path / "first", 1), files_of(tmp_path / "later", 2)
    server.history[server.commit] = server.files
    server.after_download = lambda: vars(server).update(commit="b" * 40, files=later)
    return models.load(tmp_path / "first")


def test_a_load_is_of_one_commit(first_model, monkeypatch):
    chex.assert_trees_all_equal(models.load(NAME), first_model)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    chex.assert_trees_all_equal(models.load(NAME), first_model)


@pytest.mark.parametrize("given", ["name", "name twice", "model"])
def test_an_llm_is_of_one_commit(first_model, given):
    source = first_model if given == "model" else NAME
    llm = jaxkv.LLM(source, tokenizer=None if given == "name" else NAME, memory=tiny.MEMORY)
    chex.assert_trees_all_equal(llm.model, first_model)
    assert llm.tokenizer.chat_template == "version 1"
    assert llm.checkpoint_sampling.presence_penalty == 1


@pytest.mark.parametrize(
    ("where", "fault", "message"),
    [
        ("/resolve/", (403, "GatedRepo"), "owner/small is gated: .* HF_TOKEN"),
        ("/", (404, "RepoNotFound"), "owner/small is neither a folder nor a model"),
        ("/", (404, "RevisionNotFound"), "owner/small has no revision 'v2'"),
        ("/", (503, "Down"), "cannot be reached or did not serve it .*503"),
    ],
)
def test_the_hubs_refusals_are_explained(server, where, fault, message):
    server.faults[where] = fault
    assert_refused(NAME, message, revision="v2")
