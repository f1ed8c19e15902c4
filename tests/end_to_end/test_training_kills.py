import random
import signal
import time

import jobs
import torch
from resuming import checkpoints


def test_thirty_kills(tmp_path):
    chance, folder, during_save = random.Random(0), tmp_path / "killed", 0
    folder.mkdir()
    for attempt in range(32):
        (folder / "running").unlink(missing_ok=True)
        process = jobs.start(jobs.train_to_be_killed, folder, 10**6)
        jobs.wait_for((folder / "running").exists, process)
        time.sleep(chance.uniform(0, 0.08))
        if attempt % 3 == 0:
            jobs.wait_for(lambda: any(folder.glob(".step-*.draft")), process)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        during_save += any(folder.glob(".step-*.draft"))
    assert during_save
    epochs = int(checkpoints(folder)[-1][5:-3]) // 5 + 2
    assert epochs > 3
    for place in (folder, tmp_path / "whole"):
        assert jobs.finish(jobs.train_to_be_killed, place, epochs) == 0
    final = [torch.load(place / "final.pt") for place in (folder, tmp_path / "whole")]
    torch.testing.assert_close(*final, rtol=0, atol=0)
    assert (folder / "log.csv").read_text() == (tmp_path / "whole/log.csv").read_text()
    assert len(checkpoints(folder)) == 2
