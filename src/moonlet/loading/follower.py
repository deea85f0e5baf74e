"""The program of every rank but an engine's first: it loads a share of the model, and serves the first's calls."""

import logging
import os
import signal
import sys
import time
from typing import NoReturn

import torch

from moonlet.common.errors import MoonletError, RankError
from moonlet.config.engine import EngineConfig
from moonlet.distributed.mesh import Mesh
from moonlet.distributed.process_rank import ProcessRank
from moonlet.ipc.rpc import Connection, remote
from moonlet.loading.load import load
from moonlet.loading.model_spec import ModelSpec
from moonlet.worker.ranks import in_step

log = logging.getLogger(__name__)


class RankServer:
    """Runs in a rank's process that another rank of the same machine has started."""

    def __init__(self, connection: Connection) -> None:
        """The rank talks to the others through their mesh, so it has no further use for the connection."""

    @remote
    def run_rank(self, settings: EngineConfig, process: ProcessRank) -> None:
        follow(settings, process)


def follow(settings: EngineConfig, process: ProcessRank) -> NoReturn:
    """Ends the process when it is done, without the clean-up in which a broken collective would hang."""

    def leave(reason: str) -> NoReturn:
        if process.local_rank == 0:  # the first rank of each machine speaks for it
            print(reason, file=sys.stderr, flush=True)
        os._exit(1)

    # Python would run a handler only once the wait for the next message was over.
    if callable(signal.getsignal(signal.SIGINT)):
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    mesh = Mesh(settings, process)
    mesh.watch.start(leave)
    try:
        with torch.inference_mode():
            loaded = load(ModelSpec.of(settings), lambda *done: None, mesh.process, mesh)
            first_rank = mesh.connections[0]
            first_rank.target = loaded.workers.worker
            with in_step(mesh):
                first_rank.serve()
            mesh.close()
    except MoonletError as error:
        mesh.watch.fail(f"Rank {process.rank}: {error}", isinstance(error, RankError))
    except Exception as error:
        log.exception(f"Rank {process.rank} failed.")
        mesh.watch.fail(f"Rank {process.rank} failed ({type(error).__name__}); its log has the cause.")
    else:
        os._exit(0)
    time.sleep(5)  # the watch has found the failure first, and is ending the process on another thread
    os._exit(1)
