"""Carries out a job on OpenVINO or onnxruntime. It needs only numpy and that runtime. engines.py describes the job."""

import itertools
import json
import os
import sys
import time
from pathlib import Path

import numpy as np


class OpenVino:
    def __init__(self, path: str, profiled: bool) -> None:
        import openvino

        self.version = f"OpenVINO {openvino.__version__.partition('-')[0]}"
        # The precision stays the default, as in users' programs: bfloat16 on a CPU that has it.
        options = {"INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
        self._compiled = openvino.Core().compile_model(path, "CPU", options | {"PERF_COUNT": profiled})
        self._request = self._compiled.create_infer_request()

    def run(self, feed: dict) -> dict:
        return {name: array for port, array in self._request.infer(feed).items() for name in port.names}

    def profile(self, feed: dict, runs: int) -> list[dict]:
        """Return each kernel's best time. The counters give only the mean of all runs so far, in whole microseconds."""
        totals = []
        for count in range(2, runs + 2):  # one run has been made
            self.run(feed)
            counters = self._request.profiling_info
            totals.append([count * counter.real_time.total_seconds() * 1e9 for counter in counters])
        # One run's time is a difference of totals, and so is known only to within their rounding.
        singles = np.diff(totals, axis=0) + 1e3 * np.arange(3, runs + 2)[:, None]
        best = np.minimum(singles.min(axis=0), np.subtract(totals[-1], totals[0]) / (runs - 1))
        facts = {node.friendly_name: node.get_rt_info() for node in self._compiled.get_runtime_model().get_ops()}
        return [
            {
                "node": facts[counter.node_name]["originalLayersNames"].astype(str),
                "op": facts[counter.node_name]["layerType"].astype(str),
                "type": facts[counter.node_name]["runtimePrecision"].astype(str),
                "ns": float(ns),
            }
            for counter, ns in zip(counters, best, strict=True)
            if counter.node_name in facts and ns > 0
        ]


class OnnxRuntime:
    def __init__(self, path: str, profiled: bool) -> None:
        import onnxruntime

        self.version, options = f"onnxruntime {onnxruntime.__version__}", onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def run(self, feed: dict) -> dict:
        return dict(
            zip((value.name for value in self._session.get_outputs()), self._session.run(None, feed), strict=True)
        )


def turn(session: OpenVino | OnnxRuntime, feeds: list[dict], seconds: float) -> float:
    start, passes = time.process_time(), 0
    while not passes or time.process_time() - start < seconds:
        for feed in feeds:
            session.run(feed)
        passes += 1
    return 1e9 * (time.process_time() - start) / (passes * len(feeds))


def main(runtime: str, folder: Path) -> None:
    job, numbers = json.loads((folder / "job.json").read_text()), itertools.count()

    def load(entry: dict) -> np.ndarray:
        return np.fromfile(folder / entry["file"], entry["dtype"]).reshape(entry["shape"])

    def store(array: np.ndarray) -> dict:
        array.tofile(folder / (file := f"output-{next(numbers)}"))
        return {"file": file, "dtype": array.dtype.name, "shape": array.shape}

    results, timed, version = [], [], ""
    for model in job["models"]:
        results.append(result := {"outputs": [], "costs": [], "kernels": []})
        feeds = [{name: load(entry) for name, entry in feed.items()} for feed in model["feeds"]]
        try:
            session = {"openvino": OpenVino, "onnxruntime": OnnxRuntime}[runtime](model["path"], job["profiled"] > 0)
            os.getpgrp()  # counter.c counts the instructions between two such calls
            outputs = [session.run(feed) for feed in feeds]
            os.getpgrp()
        except Exception as error:  # neither runtime has a narrower class for all its errors
            result["error"] = str(error)
            continue
        result["outputs"], version = [{name: store(x) for name, x in got.items()} for got in outputs], session.version
        if job["profiled"]:
            result["kernels"] = session.profile(feeds[0], job["profiled"])
        if job["rounds"]:
            timed.append((result, session, feeds[: job["timed"]]))
    for _ in range(job["rounds"]):
        for result, session, feeds in timed:
            result["costs"].append(turn(session, feeds, job["seconds"]))
    (folder / "result.json").write_text(json.dumps({"version": version, "results": results}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
