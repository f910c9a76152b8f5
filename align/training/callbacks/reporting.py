"""What a run records while it trains: its log, its progress and its trackers."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from transformers import TrainerCallback
from transformers.integrations import get_reporting_integration_callbacks

from lmbase.patching import patched
from lmbase.progress import Progress
from lmbase.runs import RunWriter


class LoggingCallback(TrainerCallback):
    """Writes `log.jsonl`, reports progress, and counts the seconds trained across resumes."""

    def __init__(self, folder: RunWriter, progress: Progress, step_zero: dict[str, float]) -> None:
        self._folder, self._progress, self._detail = folder, progress, ""
        self._step_zero = step_zero  # The memory probe fills it in before `on_train_begin` gets here.
        self._origin = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._origin

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._step_zero:
            self._folder.record(step_zero=self._step_zero)
        self._origin -= max((entry.get("seconds", 0) for entry in state.log_history), default=0)
        self._progress("Training", state.global_step, state.max_steps)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **kwargs: Any) -> None:
        state.log_history[-1]["seconds"] = round(self.seconds, 3)
        if "loss" in logs or "eval_runtime" in logs:
            self._folder.log("step" if "loss" in logs else "eval", **state.log_history[-1])
        if "loss" in logs:
            shown = "reward" if "reward" in logs else "loss"
            self._detail = f"{shown} {logs[shown]:.3f}"
            self._progress("Training", state.global_step, state.max_steps, self._detail)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # A step that ends the run or is checkpointed is logged, so that no metric is lost with the process.
        control.should_log |= control.should_save or state.global_step == state.max_steps
        if not control.should_log:
            self._progress("Training", state.global_step, state.max_steps, self._detail)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._folder.log("checkpoint", step=state.global_step)


class Trackers(TrainerCallback):
    """Sends the held-out metrics from before and after training to the trackers in `report_to`."""

    def __init__(self, trainer: Any, before: Mapping[str, Any]) -> None:
        kinds = tuple(get_reporting_integration_callbacks(trainer.args.report_to))
        self._trainer, self._before = trainer, before
        self._trackers = [own for own in trainer.callback_handler.callbacks if isinstance(own, kinds)]

    @contextmanager
    def kept_open(self) -> Iterator[None]:
        """A tracker closes its run when training ends, which is before the last metrics are measured."""
        with ExitStack() as stack:
            for tracker in self._trackers:
                stack.enter_context(patched(tracker, on_train_end=lambda *args, **kwargs: None))
            yield
        self._call("on_train_end")

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not state.global_step:
            self.log(self._before)

    def log(self, metrics: Mapping[str, Any], prefix: str = "") -> None:
        """They appear under `eval/`, at the trainer's present step."""
        if numbers := {
            f"eval_{prefix}{name}": value for name, value in metrics.items() if isinstance(value, float)
        }:
            self._call("on_log", logs=numbers)

    def _call(self, event: str, **more: Any) -> None:
        handler = self._trainer.callback_handler
        with patched(handler, callbacks=self._trackers):
            handler.call_event(event, self._trainer.args, self._trainer.state, self._trainer.control, **more)


class LimitRecorder(TrainerCallback):
    """Running out of memory lowers the token budget. `run.json` gets the new one, for a resume to start from."""

    def __init__(self, folder: RunWriter, paths: Callable[[], dict[str, Any]]) -> None:
        self._folder, self._paths, self._recorded = folder, paths, paths()

    def on_save(self, *args: Any, **kwargs: Any) -> None:
        if (paths := self._paths()) != self._recorded:
            self._folder.record(paths=paths)
            self._recorded = paths

    on_train_end = on_save
