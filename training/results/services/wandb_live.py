"""Shows an attempt in W&B while it trains: `python -m training.results.services.wandb_live ATTEMPT TRAINER_PID`.

It reads what the trainer writes into the store, so it is safe to kill at any time.
"""

import math
import os
import signal
import sys
import time
from pathlib import Path

from training.results.services.wandb_delivery import Session, deliver, only_sender, open_session, warn
from training.store.attempts import Attempt
from training.store.run.spec import RunSpec
from training.trainer.tracking.following import INTERRUPTIONS, SPEC_FILE
from training.trainer.tracking.outbox import DELETED
from training.trainer.tracking.rows import Onlooker, open_log

LOOK_SECONDS = 2
CONFIRM_SECONDS = 120
RETRY_SECONDS = 60
# By the reason for which the attempt ended. W&B shows 0 as finished, 255 as killed and any other as failed.
EXIT_CODES = {"finished": 0, "stopped": 255}


class Follower:
    def __init__(self, attempt: Attempt, trainer: int) -> None:
        self._attempt, self._trainer = attempt, trainer
        self._spec = RunSpec.read(attempt.staging / SPEC_FILE)
        self._open()

    def _open(self) -> None:
        self._log = open_log(self._spec)
        live_after = self._attempt.note("start")["step"] if self._log.mode == "online" else None
        self._onlooker = Onlooker(self._spec, self._log.outbox, live_after)

    def follow(self) -> None:
        while True:
            try:
                return self._follow_online() if self._log.mode == "online" else self._follow_offline()
            except Exception as error:  # The client and its HTTP library share no base class.
                if (self._log.folder / DELETED).exists():
                    self._open()
                    continue
                warn(error)
                if not self._goes_on_for(RETRY_SECONDS):
                    return None

    def _follow_online(self) -> None:
        folder = self._log.folder
        settings = {"x_disable_stats": False, "x_stats_pid": self._trainer, "x_file_stream_transmit_interval": 3}
        with only_sender(folder), open_session(folder, self._log.arguments, **settings) as session:
            self._send_until_the_end(session)
            if self._reason() in INTERRUPTIONS:
                session.run.mark_preempting()
            session.exit_code = EXIT_CODES.get(self._reason(), 1)
        session.await_confirmation()

    def _send_until_the_end(self, session: Session) -> None:
        outbox, taken = self._log.outbox, 0
        checked_at, sent_by_then = time.monotonic(), 0
        is_last_look, busy = False, [0.0]
        while True:
            began = time.monotonic()
            self._look()
            busy = [busy[-1], time.monotonic() - began]
            while rows := outbox.take(taken):
                session.send(rows)
                taken = max(rows) + 1
            if is_last_look:
                return
            if began > checked_at + CONFIRM_SECONDS:
                if session.received() < sent_by_then:  # the client has given up without a word
                    raise ConnectionError("the server has not confirmed them")
                checked_at, sent_by_then = began, session.sent
            # Where looks are slow twice in a row, they are spaced out to spare the node and the file system.
            is_last_look = not self._goes_on_for(max(LOOK_SECONDS, 10 * min(busy)))

    def _follow_offline(self) -> None:
        """Each delivery makes a folder, so there is one for each checkpoint and not for each look."""
        delivered, goes_on = None, True
        while goes_on:
            goes_on = self._goes_on_for(LOOK_SECONDS)
            if (head := self._spec.current().trajectory.head()) != delivered or not goes_on:
                self._look()
                deliver(self._log.folder, self._log.arguments, int(self._reason() == "diverged"))
                delivered = head

    def _look(self) -> None:
        if self._attempt.note("setup"):  # by then the trainer has taken any rollback that the stored losses call for
            self._onlooker.look(is_over=self._reason() == "diverged")

    def _reason(self) -> str:
        """Why the attempt has ended. Empty until it has."""
        return self._attempt.note("ending").get("reason", "")

    def _goes_on_for(self, seconds: float) -> bool:
        """Waits that long, unless the attempt ends before."""
        for _ in range(math.ceil(seconds * 4)):
            if os.getppid() != self._trainer or self._reason():
                return False
            time.sleep(0.25)
        return True


if __name__ == "__main__":
    # A signal to the whole job is meant for the trainer, whose end this process has yet to report.
    for number in (signal.SIGUSR2, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    try:
        Follower(Attempt(Path(sys.argv[1])), int(sys.argv[2])).follow()
    except (FileNotFoundError, NotADirectoryError):  # a newer attempt has taken over already
        sys.exit(1)
