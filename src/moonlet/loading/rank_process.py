"""The program of a rank that another on the same machine has started."""

import json
import os
import signal
import sys
import threading


def _leave_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends all ranks
    orders = json.loads(sys.stdin.readline())
    threading.Thread(target=_leave_with_parent, daemon=True).start()  # before the seconds that importing torch takes

    from moonlet.config.engine import EngineConfig
    from moonlet.distributed.process_rank import ProcessRank
    from moonlet.loading.follower import follow

    follow(EngineConfig.from_flags(**orders["settings"]), ProcessRank(**orders["process"]))


if __name__ == "__main__":
    main()
