import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from torchvision import datasets

from wdd.data import ImageSettings, load_images
from wdd.data.settings import NAMED_TEXTS
from wdd.errors import InputError


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WDD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def root(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def load():
    return lambda source, **settings: load_images(ImageSettings(str(source), **settings))


@pytest.fixture
def refusal(load):
    """The message with which a source is refused."""

    def message(source, **settings):
        with pytest.raises(InputError) as caught:
            load(source, **settings)
        assert len(str(caught.value).splitlines()) <= 8
        return str(caught.value)

    return message


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.fetched.append(self.path)
        if self.server.stalls:
            self.server.closing.wait()
        else:
            super().do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A loopback server of the files in `server.folder`, in place of every download address."""
    folder = tmp_path / "served"
    folder.mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        server.folder, server.fetched, server.stalls, server.closing = folder, [], False, threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(datasets.FashionMNIST, "mirrors", [server.url])
        for dataset in (datasets.CIFAR10, datasets.CIFAR100):
            monkeypatch.setattr(dataset, "url", server.url + dataset.filename)
        monkeypatch.setitem(
            NAMED_TEXTS, "shakespeare", (server.url + "input.txt", NAMED_TEXTS["shakespeare"][1])
        )
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.closing.set()
        server.shutdown()
