"""A callback that writes the figures of `fit` for TensorBoard."""

import os
import time
import weakref
from pathlib import Path

from singa_lite.training.callbacks import Callback
from singa_lite.training.history import Logs
from singa_lite.training.trainable import optimizers_of


class EventFile:
    """A new file of scalars in `folder`, closed at the latest when it is dropped.

    It uses the class below tensorboardX's SummaryWriter, whose `flush` leaves events in a queue and
    whose thread would outlive a `fit` that raised.
    """

    def __init__(self, folder: Path) -> None:
        try:
            from tensorboardX import event_file_writer, summary
            from tensorboardX.proto.event_pb2 import Event
        except ImportError as error:
            error.add_note('The TensorBoard callback needs: pip install "singa_lite[tensorboard]"')
            raise
        folder.mkdir(parents=True, exist_ok=True)
        # Without the suffix, a file that was begun in the same second would be overwritten.
        self._writer = event_file_writer.EventsWriter(str(folder / "events"), f".{time.time_ns()}")
        self._event, self._scalar = Event, summary.scalar
        self.close = weakref.finalize(self, self._writer.close)

    def write(self, figures: Logs, step: int) -> None:
        for name, value in figures.items():
            scalar = self._scalar(name, float(value))
            self._writer.write_event(self._event(wall_time=time.time(), step=step, summary=scalar))
        self._writer.flush()


class TensorBoard(Callback):
    """Write each epoch's figures and learning rate into `log_dir`, by the epoch's number from 1.

    With `per_batch` it also writes each batch's, as "batch/loss" and so on, by the number of
    updates. A resumed run carries on its curves. Of several processes, only the first writes.
    It needs `pip install "singa_lite[tensorboard]"`.
    """

    def __init__(self, log_dir: str | os.PathLike[str], per_batch: bool = False) -> None:
        self.log_dir, self.per_batch = Path(log_dir).expanduser().absolute(), per_batch
        self._file: EventFile | None = None

    @property
    def hears_batches(self) -> bool:
        return self.per_batch

    def on_train_begin(self) -> None:
        self._file = EventFile(self.log_dir) if self.run.world.rank == 0 else None
        self._optimizers = optimizers_of(self.model)

    def on_batch_end(self, batch: int, logs: Logs) -> None:
        if self._file is not None:
            updates = max((x.count_calls()[0] for x in self._optimizers.values()), default=batch)
            self._file.write({f"batch/{name}": value for name, value in logs.items()}, updates)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if self._file is not None:
            rates = {f"{name}/lr": optimizer.lr for name, optimizer in self._optimizers.items()}
            self._file.write(logs | rates, epoch + 1)

    def on_train_end(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None
