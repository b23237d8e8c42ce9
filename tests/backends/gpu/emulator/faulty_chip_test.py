"""usage: faulty_chip_test.py COMMAND PLUGIN MODEL

On a chip with a wrong lane, the command names the kernels that it gave up, and its results hold.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

command, plugin, model = sys.argv[1:]
os.environ["NYBBLE_BACKEND_PATH"] = str(Path(plugin).resolve().parent)
os.environ.update(NYBBLE_EMULATED_CHIP="cdna3", NYBBLE_WRONG_LANE="1")
FAMILIES = "attention, few-rows, many-rows"


def run(*arguments):
    return subprocess.run([command, *arguments], capture_output=True, text=True, check=True)


assert FAMILIES in run("devices").stdout
backends = json.loads(run("devices", "--json").stdout)["backends"]
assert FAMILIES in next(b for b in backends if b["name"] == "hip")["devices"][0]["warning"]

verified = run("verify", model, "--backend", "hip", "--json")
report = json.loads(verified.stdout)
assert FAMILIES in verified.stderr and FAMILIES in report["warning"]
assert report["results"] and all(result["passed"] for result in report["results"])
