"""A script for `torchrun --max-restarts 1`: a rank is killed, and rank 0 comes back late."""

import json
import os
import signal
import time
from pathlib import Path

from torch import distributed

from support.training import at, counter, numbers

RANK, ATTEMPT = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def wait_for(pattern):
    while not any(Path().glob(pattern)):
        time.sleep(0.01)


def addresses():
    """What Gloo has left in torchrun's store."""
    store = distributed.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    return {key: store.get(key).hex() for key in store.list_keys() if "/cpu/" in key}


def die(_event):
    wait_for("run/checkpoints/*.safetensors")
    Path("addresses.json").write_text(json.dumps(addresses()))
    os.kill(os.getpid(), signal.SIGKILL)


if (RANK, ATTEMPT) == (0, 1):
    wait_for("joining")
    time.sleep(1)  # for rank 1 to read the store
elif ATTEMPT:
    Path("joining").touch()
trainer = counter(epochs=3, callbacks=[at(2, 1, die)] if (RANK, ATTEMPT) == (1, 0) else [])
model = trainer.fit(numbers([0] * 4, batch_size=2))
# Whether a stale address does harm depends on which rank dials, so check that none was in the way.
stale = json.loads(Path("addresses.json").read_text())
assert stale and stale.items() < addresses().items()
Path(f"{RANK}.json").write_text(json.dumps([ATTEMPT, model.w.item()]))
