"""Public sets, served from this machine."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from longlag import LonglagError, make_task
from longlag.data import downloads
from longlag.registry import tasks

TEXT = b"to be or not to be\n" * 20


@pytest.fixture
def server(tmp_path, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            served.asked.append(self.path)
            self.send_response(200)
            self.send_header("Content-Length", str(len(served.content)))
            self.end_headers()
            self.wfile.write(served.content)

        def log_message(self, *_):
            pass

    served = HTTPServer(("127.0.0.1", 0), Handler)
    served.asked, served.content = [], TEXT
    served.url = f"http://127.0.0.1:{served.server_port}/"
    public = downloads.PublicSet(served.url, {"input.txt": hashlib.sha256(TEXT).hexdigest()})
    monkeypatch.setattr(downloads, "PUBLIC", {"tinyshakespeare": public})
    monkeypatch.setenv("LONGLAG_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
    yield served
    served.shutdown()
    served.server_close()


def characters(path="tinyshakespeare"):
    return make_task("language_model", path=path).fitted["characters"]


def test_a_set_is_fetched_once_with_a_progress_bar_and_again_if_damaged(server, tmp_path, capsys):
    assert characters() == characters() == "\n benort"
    assert server.asked == ["/input.txt"]
    assert "100%" in capsys.readouterr().err
    (tmp_path / "cache" / "tinyshakespeare" / "input.txt").write_text("x" * 99)
    assert characters() == "\n benort"


def test_nothing_is_fetched_unless_it_is_named_and_used(server, tmp_path):
    make_task("language_model", path="tinyshakespeare")
    with pytest.raises(LonglagError, match=r"does not exist.*public sets tinyshakespeare"):
        characters("data/tinyshakespeare")
    (tmp_path / "tinyshakespeare").write_text("ab" * 50)
    assert characters() == "ab"
    assert server.asked == []


def test_a_wrong_checksum_leaves_no_file(server, tmp_path):
    server.content = b"something else"
    with pytest.raises(LonglagError, match="checksum is wrong"):
        characters()
    assert list((tmp_path / "cache" / "tinyshakespeare").iterdir()) == []


def test_without_a_network_the_message_says_what_to_get(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(LonglagError, match=f"pass it as task.path:\n  {server.url}input.txt"):
        characters()


def test_every_public_set_belongs_to_a_task():
    offered = [name for plugin in tasks.all().values() for name in getattr(plugin.cls, "public_sets", ())]
    assert sorted(offered) == sorted(downloads.PUBLIC)
