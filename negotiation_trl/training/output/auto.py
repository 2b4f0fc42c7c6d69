"""`resume_from_checkpoint: auto`: one command for a run's first launch, and for every later one."""

from transformers import TrainerCallback, TrainerControl, TrainerState

from ...errors import InputError
from ...evaluation.settings import differences
from ...storage import checkpoints, ownership
from ...storage.formats import CHECKPOINT_SEAL, RUN, STATUS, Record
from ...storage.run_folder import WARM_START, RunFolder
from ...terminal import say_once
from ..config import NegotiationConfig

# They may differ from one launch to the next.
_OF_A_LAUNCH = ("resume_from_checkpoint", "overwrite_output_dir", "output_dir", "run_name", "local_rank")


def is_auto(args: NegotiationConfig) -> bool:
    return _says_auto(args._given.get("resume_from_checkpoint"))


def settle(args: NegotiationConfig, wanted: str | bool | None = None) -> str | bool | None:
    """Turns `auto` into what the folder calls for, in `args`. Returns what to resume from, `wanted` going first."""
    if not _says_auto(wanted or args.resume_from_checkpoint):
        return wanted or args.resume_from_checkpoint
    for name, harm in {"overwrite_output_dir": "delete the run", "save_only_model": "find no optimizer"}.items():
        if name in args._given:
            raise InputError(
                f"With `{name}`, a later launch under `resume_from_checkpoint: auto` would {harm}. Remove it."
            )
    folder = RunFolder(args.output_dir)
    args._given["resume_from_checkpoint"] = "auto"
    resumable = folder.latest() or any(map(checkpoints.is_trls, checkpoints.by_step(folder.path).values()))
    args.resume_from_checkpoint = "true" if resumable else None
    if not args.resume_from_checkpoint:
        _check_nothing_to_lose(folder)
        args.overwrite_output_dir = RUN.is_in(folder.path) or bool(ownership.saved_model(folder.path / WARM_START))
        if args.overwrite_output_dir:
            say_once(f"The run in {folder.path} did not reach a checkpoint, so it starts again.")
    return args.resume_from_checkpoint


def has_finished(args: NegotiationConfig) -> bool:
    """With these very settings. With others, such as more steps, the run is resumed or refused like any other."""
    path = RunFolder(args.output_dir).path
    if not (RUN.is_in(path) and STATUS.is_in(path)) or STATUS.read(path)["state"] != "finished":
        return False
    return not any(differences(_of_the_run(RUN.read(path)["recipe"]), _of_the_run(args._given)))


class SaveTheLastStep(TrainerCallback):
    """So that a launch which fails after it, in the final evaluation say, is not followed by a whole new run."""

    def on_step_end(
        self, args: NegotiationConfig, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        control.should_save |= is_auto(args) and state.global_step >= state.max_steps


def _check_nothing_to_lose(folder: RunFolder) -> None:
    sealed = [path for path in checkpoints.by_step(folder.path).values() if CHECKPOINT_SEAL.is_in(path)]
    if sealed or ownership.saved_model(folder.path):
        reason = f" ({sealed[0].name}: {checkpoints.damage(sealed[0]) or 'it has no optimizer'})" if sealed else ""
        raise InputError(
            f"{folder.path} holds trained weights, and no checkpoint to carry on from{reason}. Choose another "
            "`output_dir`, or delete that run."
        )


def _says_auto(value: object) -> bool:
    return str(value).lower() == "auto"


def _of_the_run(given: Record) -> Record:
    return {name: value for name, value in given.items() if name not in _OF_A_LAUNCH}
