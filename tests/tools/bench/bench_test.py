"""Runs `nybble bench` as a user does. It checks what is reported, and never a speed."""

import json
import math
import os
import shutil
import struct
import subprocess
import sys
import tempfile
import unittest
import xml.etree.ElementTree as ElementTree
from pathlib import Path

COMMAND = Path(sys.argv.pop(1)).resolve()
HAS_GGML = sys.argv.pop(1) == "true"
SMALL = ["--shape", "48x256", "--rows", "1,5"]


def bench(*arguments, backend="cpu", command=COMMAND, env=None):
    threads = ["--backend", backend, "--threads", "1", "--milliseconds", "0"]
    return subprocess.run(
        [command, "bench", *threads, *arguments], capture_output=True, text=True, env=env
    )


class BenchTest(unittest.TestCase):
    def report(self, *arguments, **options):
        run = bench("--json", *arguments, **options)
        self.assertEqual(run.returncode, 0, run.stderr)
        return json.loads(run.stdout)

    def test_times_every_combination(self):
        report = self.report("--format", "q4_k,INT4", "--activations", "f16,f32", *SMALL)
        self.assertEqual(
            [(r["format"], r["n"], r["k"], r["m"], r["activations"]) for r in report["results"]],
            [(f, 48, 256, m, x) for f in ("Q4_K", "INT4") for m in (1, 5) for x in ("f16", "f32")],
        )
        for result in report["results"]:
            for time in ("us", "read_us", "dense_us"):
                self.assertGreater(result[time], 0)
            has_peer = HAS_GGML and result["format"] == "Q4_K"
            self.assertEqual(result["ggml_us"] is not None, has_peer, report["ggml"])
        self.assertEqual(report["layer"], [])

    def test_the_layer_is_the_sum_of_its_shapes(self):
        report = self.report("--format", "Q2_K", "--rows", "1", "--skip", "dense,ggml")
        shapes = [(r["n"], r["k"]) for r in report["results"]]
        self.assertEqual(shapes, [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)])
        (layer,) = report["layer"]
        for time in ("us", "read_us"):
            self.assertAlmostEqual(layer[time], sum(r[time] for r in report["results"]))
        self.assertIsNone(layer["dense_us"])
        self.assertIsNone(layer["ggml_us"])

    def test_forces_each_kernel_that_can_compute_the_product(self):
        results = self.report("--kernel", "all", "--precision", "high", *SMALL)["results"]
        self.assertIn("scalar/float", [r.get("forced") for r in results])
        for result in results:
            self.assertEqual(result.get("forced", result["kernel"]), result["kernel"])
            self.assertTrue(result["kernel"].endswith("/float"))

    def test_runs_on_the_mock_with_every_option_of_groups(self):
        groups = ["--group-size", "0", "--zeros", "real", "--scale-type", "bf16", "--act-order"]
        report = self.report("--format", "int8", *groups, "--skip", "dense", *SMALL, backend="mock")
        self.assertEqual(len(report["results"]), 2)

    def test_times_each_kind_of_matrix_in_a_model(self):
        model = Path(os.environ.get("NYBBLE_TEST_DATA", "")) / "stories-q4_k_m.gguf"
        if not model.exists():
            self.skipTest("NYBBLE_TEST_DATA names no folder with stories-q4_k_m.gguf")
        results = self.report(str(model), "--rows", "1", "--skip", "all")["results"]
        kinds = [(r["format"], r["n"], r["k"]) for r in results]
        self.assertEqual(len(kinds), len(set(kinds)))
        self.assertLessEqual({"Q4_K", "Q6_K"}, {r["format"] for r in results})

    def test_times_experts_and_their_geometric_mean(self):
        stacks = ["--experts", "6", "--top", "2", "--format", "Q4_K,Q8_0,Q5_1"]
        report = self.report(*stacks, *SMALL)
        self.assertEqual((report["experts"], report["top"]), (6, 2))
        self.assertEqual(
            [(r["format"], r["m"]) for r in report["results"]],
            [(f, m) for f in ("Q4_K", "Q8_0", "Q5_1") for m in (1, 5)],
        )
        self.assertEqual([mean["m"] for mean in report["means"]], [1, 5])
        for mean in report["means"]:
            for time in ["us", "read_us", "sort_us"] + ["ggml_us"] * HAS_GGML:
                times = [r[time] for r in report["results"] if r["m"] == mean["m"]]
                self.assertAlmostEqual(mean[time], math.prod(times) ** (1 / 3))
        run = bench(*stacks, *SMALL, backend="mock")
        self.assertRegex(run.stdout, r"geometric mean +5 +f32", run.stderr)

    def test_experts_have_matrices_of_their_own_by_default(self):
        report = self.report("--experts", "2", "--rows", "1", "--skip", "all")
        self.assertEqual(
            [(r["format"], r["n"], r["k"]) for r in report["results"]],
            [("Q4_K", 1280, 2560), ("Q5_K", 1280, 2560), ("Q5_1", 2560, 640), ("Q8_0", 2560, 640)],
        )

    def test_times_elementwise_operations_and_their_fusion(self):
        results = self.report("--elementwise", "--shape", "48x256")["results"]
        self.assertEqual(
            [(r["operation"], r["m"], r["k"]) for r in results],
            [(name, 48, 256) for name in ("RmsNorm", "SwiGLU", "GeGLU", "GeGLU with tanh")]
            + [(f"norm, {name} and SwiGLU", 1, 256) for name in ("halves", "gate, up")],
        )
        for result in results:
            self.assertGreater(result["us"], 0)
            self.assertGreater(result["bare_us" if "format" in result else "move_us"], 0)
        run = bench("--elementwise", "--shape", "48x256", backend="mock")
        self.assertRegex(run.stdout, r"SwiGLU +Q4_K 48x256 +1x256 +f32", run.stderr)

    def test_starts_without_the_peer_and_says_why(self):
        with tempfile.TemporaryDirectory() as folder:
            command = shutil.copy(COMMAND, folder)
            folders = [str(COMMAND.parent.parent), os.environ.get("LD_LIBRARY_PATH")]
            env = os.environ | {"LD_LIBRARY_PATH": ":".join(filter(None, folders))}
            report = self.report(*SMALL, command=command, env=env)
        self.assertIn("not in this build", report["ggml"])
        self.assertIsNone(report["results"][0]["ggml_us"])

    def test_plots_a_point_for_each_time(self):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "a plot.svg"
            run = bench(*SMALL, "--skip", "ggml", "--plot", str(path))
            self.assertEqual(run.returncode, 0, run.stderr)
            svg = ElementTree.parse(path)
        self.assertRegex(run.stdout, r"Q4_K +48x256 +5 +f32")
        self.assertEqual(len(svg.findall(".//{*}circle")), 6)
        self.assertIn("48x256 in Q4_K", [text.text for text in svg.findall(".//{*}text")])

    def test_a_name_from_a_file_leaves_the_plot_well_formed(self):
        name = "<&\x01\ufffe".encode() + b"\xff"
        header = b"GGUF" + struct.pack("<IQQQ", 3, 1, 0, len(name)) + name
        header += struct.pack("<IQQIQ", 2, 32, 2, 0, 0)
        with tempfile.TemporaryDirectory() as folder:
            model, path = Path(folder) / "<m\ufffe>.gguf", Path(folder) / "plot.svg"
            model.write_bytes(header.ljust(96, b"\0") + struct.pack("<f", 1) * 64)
            run = bench(str(model), "--rows", "1", "--skip", "ggml", "--plot", str(path))
            self.assertEqual(run.returncode, 0, run.stderr)
            self.assertIn("<&", "".join(ElementTree.parse(path).getroot().itertext()))

    def test_failures_are_one_line_that_names_the_cause(self):
        for arguments, status, cause in [
            (["--format", "Q9"], 2, "Q9"),
            (["--shape", "4096"], 2, "NxK"),
            (["--shape", "16x100"], 2, "100"),
            (["--rows", "0"], 2, "--rows"),
            (["--kernel", "warp"], 2, "scalar/float"),
            (["model.gguf", "--format", "Q4_K"], 2, "model"),
            (["--top", "2"], 2, "--experts"),
            (["--experts", "0"], 2, "--experts"),
            (["--experts", "4", "--top", "5"], 2, "--top"),
            (["--experts", "8", "--rows", "16777216"], 2, "slots"),
            (["--experts", "4", "--elementwise"], 2, "--elementwise"),
            (["--elementwise", "model.gguf"], 2, "model"),
            (["--elementwise", "--kernel", "all"], 2, "--kernel"),
            (["--elementwise", "--shape", "3x256"], 2, "halves"),
            (["--elementwise", "--shape", "1000000x1048576"], 1, "allocate"),
            (["missing.gguf"], 1, "missing.gguf"),
            (["--shape", "1000000x1048576"], 1, "allocate"),
            ([*SMALL, "--plot", f"{COMMAND}/plot.svg"], 1, "plot.svg"),
        ]:
            with self.subTest(arguments):
                run = bench(*arguments)
                self.assertEqual(run.returncode, status, run.stderr)
                self.assertEqual(run.stderr.count("\n"), 1)
                self.assertIn(cause, run.stderr)


if __name__ == "__main__":
    unittest.main()
