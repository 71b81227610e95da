"""The ways in which a server comes to hold our weights. It reads them from a folder that both sides see."""

import contextlib
import shutil
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import filelock

from detalign.common.errors import DetalignError
from detalign.common.files import read_json, write_json
from detalign.generation.server.client import ServedWeights, ServerRefused, VllmClient
from detalign.runtime.distributed import ranks
from detalign.runtime.storage.checkpoint.contents import ADAPTER_CONFIG

_OURS = "detalign-"
"""Begins the names of our adapters, and the labels of our full weights."""
_AMPLIFIED = 1024


@dataclass(frozen=True)
class WeightsSource:
    key: str
    """The same on every attempt of one trial, which can then remove what a killed one left, and on no other."""
    root: Path
    """The folder that the server sees, and other trials too."""
    write: Callable[[Path], None]
    """Writes the weights as they are now. All ranks call it."""
    updates: Callable[[], int]
    """Changes whenever the weights do."""


class Sender:
    """For the model that the server was started with. Only rank 0 calls its methods, apart from `write`."""

    def __init__(self, client: VllmClient) -> None:
        self.client = client
        self.version = _OURS + uuid.uuid4().hex

    def write(self) -> None:
        """Makes the present weights a new `version`, if they have changed."""

    def begin_turn(self) -> None:
        """Until `end_turn`, which another thread may call, no other trial replaces our weights."""

    def end_turn(self) -> None:
        pass

    def starts_as_ours(self) -> bool:
        """Whether what the server holds before the first `send` must equal our model. Raises if it is of no use."""
        return False

    def send(self) -> ServedWeights:
        self._require_own_weights()
        return ServedWeights(self.client.model().name, self.version)

    def is_held(self) -> bool:
        """Whether the server still has what was sent last. Raises if another run has replaced it."""
        self._require_own_weights()
        return True

    def send_amplified(self) -> ServedWeights | None:
        """Weights that differ far more from the model's own, if the server may round ours away."""
        return None

    def close(self) -> None:
        pass

    def _require_own_weights(self) -> None:
        if (self.client.weights_label() or "").startswith(_OURS):
            raise DetalignError(
                f"{self.client.title} no longer has the model that it was started with, since a run that trains full "
                "weights has sent its own. Restart it, or use another server."
            )


class _FileSender(Sender):
    def __init__(self, client: VllmClient, source: WeightsSource) -> None:
        super().__init__(client)
        self._source, self._prefix = source, f"{_OURS}{source.key}-"
        self._own = source.root / source.key
        self._written: int | None = None

    @property
    def _folder(self) -> Path:
        return self._own / self.version

    def write(self) -> None:
        if self._written == (updates := self._source.updates()):
            return
        # Never the same name or path twice, since the server keeps what it has computed under them.
        self.version = ranks.on_rank_zero(lambda: self._prefix + uuid.uuid4().hex)
        ranks.together(self._make_folder)
        self._source.write(self._folder)
        self._written = updates

    def _make_folder(self) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise DetalignError(f"The weights for the server cannot be written: {error}.") from None

    def _remove_earlier_files(self) -> None:
        for folder in set(self._own.iterdir()) - {self._folder}:
            shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        shutil.rmtree(self._own, ignore_errors=True)


class AdapterSender(_FileSender):
    """Each trial's adapter has a name of its own, so many can use one server at once."""

    def send(self) -> ServedWeights:
        self._require_own_weights()
        self._unload()
        self._remove_earlier_files()
        self.client.load_adapter(self._folder, self.version)
        return ServedWeights(self.version, self.version)

    def is_held(self) -> bool:
        return super().is_held() and self.version in self.client.adapters()

    def send_amplified(self) -> ServedWeights:
        name = self._prefix + uuid.uuid4().hex
        config = shutil.copytree(self._folder, self._own / name) / ADAPTER_CONFIG
        settings = read_json(config)
        write_json(config, settings | {"lora_alpha": settings["lora_alpha"] * _AMPLIFIED})
        self.client.load_adapter(config.parent, name)
        return ServedWeights(name, name)

    def _unload(self) -> None:
        for name in self.client.adapters():
            if name.startswith(self._prefix):
                self.client.unload_adapter(name)

    def close(self) -> None:
        with contextlib.suppress(DetalignError):  # a server that is gone holds nothing
            self._unload()
        super().close()


class FullSender(_FileSender):
    """A server has one set of full weights. So trials that share it take turns, and each loads its own first."""

    def __init__(self, client: VllmClient, source: WeightsSource, server_key: str, model_key: str) -> None:
        """The keys stand for the server's address, and for the model that the trial began with."""
        super().__init__(client, source)
        self._of_this_model = f"{_OURS}{model_key}-"
        self._lock = filelock.FileLock(source.root / f"{server_key}.lock", thread_local=False)
        self._is_sent = False
        """In this turn, or found to be there still."""
        self._root: str | None = None
        """What the server was started with, when this trial first met it."""

    @property
    def _label(self) -> str:
        return self._of_this_model + self.version

    def begin_turn(self) -> None:
        self._lock.acquire()

    def end_turn(self) -> None:
        self._is_sent = False
        self._lock.release()

    def starts_as_ours(self) -> bool:
        label, self._root = self.client.weights_label(), self.client.model().root
        if label is None:
            raise ServerRefused(
                f"{self.client.title} takes no full weights. Start it with VLLM_SERVER_DEV_MODE=1, or use `lora`."
            )
        if label.startswith(_OURS) and not label.startswith(self._of_this_model):
            raise ServerRefused(
                f"{self.client.title} has the weights of a run that began with another model. Restart it with this "
                "trial's model."
            )
        return not label.startswith(_OURS) and not self._source.updates()

    def send(self) -> ServedWeights:
        served = self.client.model()
        if served.root != self._root:
            raise DetalignError(
                f"{self.client.title} was restarted with {served.root} in place of {self._root}, so it is not sent "
                "our weights."
            )
        self.client.load_weights(self._folder, self._label)
        self._is_sent = True
        self._remove_earlier_files()
        return ServedWeights(served.name, self.version)

    def is_held(self) -> bool:
        label = self.client.weights_label() or ""
        if self._is_sent and label != self._label and label.startswith(_OURS):
            raise DetalignError(
                f"{self.client.title} got another run's weights while this one was sampling. "
                "Runs that share a server take turns only if they have the same `url` and `weights_dir`."
            )
        self._is_sent = label == self._label
        return self._is_sent
