"""Uploads to the Hub: only when asked to, in the background, and never at the cost of the run."""

import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from threading import Lock

from accelerate.utils import gather_object
from huggingface_hub import CommitInfo, HfApi
from transformers import TrainingArguments

from ...storage import ownership
from ...storage.checkpoints import files_of
from ...storage.formats import OWN_BASE
from ...terminal import say_once

Upload = Future[CommitInfo | None]  # None if it failed
STAGED = ".upload-"


class Uploader:
    """Only the first rank uploads."""

    def __init__(self, args: TrainingArguments) -> None:
        self._args, self._token, self._private = args, args.hub_token, args.hub_private_repo
        self._thread = ThreadPoolExecutor(1)
        self._uploads: list[Upload] = []
        self._staging, self._has_staged = Lock(), False
        self.repository: str | None = None

    def sign_in(self, token: str | None, private: bool | None) -> None:
        """What is not None takes the place of the config's."""
        self._token, self._private = token or self._token, self._private if private is None else private

    def create_repository(self) -> None:
        with _or_warn("Creating the repository on the Hub"):
            self._repository()

    def send_model(self, message: str | None, branch: str | None = None) -> Upload | None:
        folder = Path(self._args.output_dir)
        with _or_warn(f"Uploading {folder}"):
            with self._staging:  # at once, since the next save replaces these files
                staged = self._stage(folder, _model_files(folder))
            return self._queue(partial(self._upload, folder, staged, branch or self._args.hub_revision, message))
        return None

    def send_checkpoint(self, folder: Path, step: int) -> None:
        if self._args.push_to_hub and self._args.hub_strategy != "end":
            everything = [path for path in files_of(folder) if path.name != ownership.ARGUMENTS]
            files = _model_files(folder) if self._args.hub_strategy == "every_save" else everything
            self._queue(partial(self._upload_checkpoint, folder, files, step))

    def wait(self, only_the_latest: bool = False) -> None:
        """All ranks call this together. They keep in touch, since an upload can outlast a collective's time-out."""
        if only_the_latest and any([each.cancel() for each in self._uploads[:-1]]):  # noqa: C419 (cancel them all)
            say_once("The run is stopping, so of the checkpoints that wait for the Hub only the latest is uploaded.")
        while any(gather_object([bool(wait(self._uploads[-1:], timeout=1).not_done)])):
            say_once("Waiting for the upload to the Hub.")

    def _repository(self) -> str:
        """Made when it is first needed, in case the Hub was down at the start."""
        if self.repository is None:
            name = self._args.hub_model_id or Path(self._args.output_dir).absolute().name
            self.repository = HfApi(token=self._token).create_repo(name, private=self._private, exist_ok=True).repo_id
        return self.repository

    def _queue(self, upload: Callable[[], CommitInfo | None]) -> Upload:
        self._uploads.append(self._thread.submit(upload))
        return self._uploads[-1]

    def _stage(self, folder: Path, files: list[Path]) -> Path:
        """Links, so that the files outlive a checkpoint that is deleted during its upload."""
        output = Path(self._args.output_dir)
        if not self._has_staged:
            for left in output.glob(f"{STAGED}{'?' * 8}"):  # by a launch that was killed
                shutil.rmtree(left, ignore_errors=True)
        self._has_staged = True
        staged = Path(mkdtemp(prefix=STAGED, dir=output))
        try:
            for path in files:
                ownership.link(path, staged / path.relative_to(folder))
        except OSError:
            shutil.rmtree(staged, ignore_errors=True)
            raise
        return staged

    def _upload_checkpoint(self, folder: Path, files: list[Path], step: int) -> CommitInfo | None:
        """Staged only when its turn comes, so that those which wait keep nothing from `save_total_limit`."""
        with _or_warn(f"Uploading {folder}"):
            try:
                with self._staging:
                    staged = self._stage(folder, files)
            except FileNotFoundError:
                say_once(f"The Hub is slower than the run, so step {step} was deleted before it could be uploaded.")
                return None
            return self._upload(folder, staged, f"step-{step}", f"Step {step}")
        return None

    def _upload(self, source: Path, staged: Path, branch: str | None, message: str | None) -> CommitInfo | None:
        try:
            with _or_warn(f"Uploading {source}"):
                api, repository = HfApi(token=self._token), self._repository()
                if branch:
                    api.create_branch(repository, branch=branch, exist_ok=True)
                return api.upload_folder(
                    repo_id=repository, folder_path=staged, revision=branch, commit_message=message
                )
            return None
        finally:
            shutil.rmtree(staged, ignore_errors=True)


def _model_files(folder: Path) -> list[Path]:
    """Not the logs, which hold the catalogue's secret costs, nor training_args.bin, which is a pickle."""
    weights = ownership.ADAPTER if ownership.named(folder, ownership.ADAPTER) else ownership.WHOLE_MODEL
    files = ownership.named(folder, weights, ownership.TOKENIZER, r"(negotiation|fingerprint)\.json|README\.md")
    return [
        path for path in files if path.parent.name in ("additional_chat_templates", OWN_BASE) or path.parent == folder
    ]


@contextmanager
def _or_warn(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001 (the client, its transport and its storage each have their own)
        say_once(f"{action} failed, and the run goes on: {error}. `hf upload` can send it later.")
