"""Runs docs/examples/generate_on_ranks.cc. Usage: mpi_example_test.py MPIRUN PROGRAM"""

import subprocess
import sys
import unittest
from pathlib import Path

MODELS = Path(__file__).parents[1] / "formats" / "fixtures" / "models"


def run(ranks, model):
    command = [sys.argv[1], "-n", str(ranks), sys.argv[2], MODELS / model, "FIJKLMNOPQRSTUV"]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


class ExampleTest(unittest.TestCase):
    def test_two_and_four_ranks_give_the_text_of_one(self):
        for model in ["gpt_oss", "qwen3_gptq"]:
            alone = run(1, model)
            self.assertGreater(len(set(alone.stdout)), 3, alone.stderr)
            for ranks in [2, 4]:
                result = run(ranks, model)
                self.assertEqual(result.stdout, alone.stdout, result.stderr)

    def test_heads_that_cannot_be_shared_are_an_error_and_no_hang(self):
        result = run(3, "llama")
        self.assertNotEqual(result.returncode, 0)
        self.assertIn("3 ranks", result.stderr)


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
