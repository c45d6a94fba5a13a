"""Every way in which a program can open a model and feed it."""

import sys
from pathlib import Path

import numpy as np
from programs import feeds_in, recorded, save_model, values_in

import qtool


def test_every_way_to_run_a_session_is_recorded_in_order_and_still_answers():
    result = recorded("""
        import threading
        session, value = open_model(), ort.OrtValue.ortvalue_from_numpy
        def check(y, given):
            assert np.array_equal(y, x(2 * given))
        def bound(given):
            session.run_with_iobinding(binding)
            check(binding.copy_outputs_to_cpu()[0], given)

        check(session.run(None, {"x": x(1)})[0], 1)
        check(session.run(input_feed={"x": [[2, 2, 2, 2]]}, output_names=["y"])[0], 2)
        check(session.run(None, {"x": value(x(3))})[0], 3)
        check(session.run_with_ort_values(["y"], {"x": value(x(4))})[0].numpy(), 4)

        binding, buffer = session.io_binding(), x(5)
        binding.bind_output("y")
        binding.bind_cpu_input("x", buffer)
        bound(5)
        buffer[:] = 6
        bound(6)
        binding.bind_ortvalue_input("x", held := value(x(7)))
        bound(7)
        held.update_inplace(x(8))
        bound(8)
        binding.bind_input("x", "cpu", 0, np.float32, shape=[1, 4], buffer_ptr=buffer.ctypes.data)
        buffer[:] = 9
        bound(9)

        options, done = ort.SessionOptions(), threading.Event()
        options.intra_op_num_threads = 2
        other, feed = ort.InferenceSession(path_or_bytes="model.onnx", sess_options=options), {"x": x(10)}
        other.run_async(["y"], feed, lambda *_: done.set(), None)
        assert done.wait(60)

        state = ort.capi._pybind_state
        feeds, fetches, held = state.OrtValueVector(), state.OrtValueVector(), value(x(11))
        feeds.push_back(held._get_c_value())
        cpu = state.OrtDevice(state.OrtDevice.cpu(), state.OrtDevice.default_memory(), 0)
        session.run_with_ortvaluevector(ort.RunOptions(), ["x"], feeds, ["y"], fetches, [cpu])
        check(fetches[0].numpy(), 11)
    """)
    assert values_in() == list(range(1, 12)) and result.notes == ()
    assert all(feed["x"].dtype == np.float32 and feed["x"].shape == (1, 4) for feed in feeds_in())
    (model,) = result.models
    assert (model.model, model.folder, model.runs) == (Path("model.onnx").absolute(), Path("feeds/model"), 11)
    assert list(Path("feeds").iterdir()) == [model.folder]


def test_an_input_is_saved_as_it_was_before_a_run_that_overwrites_it():
    save_model(graph="(float[n, 4] x) => (float[n, 4] y) { y = Add(x, x) }")
    recorded("""
        session, state = open_model(), ort.OrtValue.ortvalue_from_numpy(x(1))
        binding = session.io_binding()
        binding.bind_ortvalue_input("x", state)
        binding.bind_ortvalue_output("y", state)
        for _ in range(3):
            session.run_with_iobinding(binding)
    """)
    assert values_in() == [1, 2, 4]


def test_odd_names_types_and_layouts_come_back_and_suit_the_data_flag():
    model = save_model(
        graph="""(float[n, 4] x, string[m] file, bool allow_pickle, float16[1, k] past)
        => (float[n, 4] y, string[m] a, bool b, float16[1, k] c)
        { y = MatMul(x, w)  a = Identity(file)  b = Not(allow_pickle)  c = Identity(past) }"""
    )
    model.graph.input[3].name = model.graph.node[3].input[0] = "/past/key:0"
    Path("model.onnx").write_bytes(model.SerializeToString())
    recorded("""
        open_model().run(None, {
            "x": np.arange(8, dtype=np.float32).reshape(4, 2).T, "file": np.array(["naïve", ""], object),
            "allow_pickle": np.array(True), "/past/key:0": np.zeros((1, 0), np.float16),
        })
    """)
    (feed,) = feeds_in()
    assert feed["x"].tolist() == [[0, 2, 4, 6], [1, 3, 5, 7]] and feed["file"].tolist() == ["naïve", ""]
    assert feed["allow_pickle"].shape == () and feed["/past/key:0"].shape == (1, 0)
    assert qtool.calibrate("model.onnx", "feeds/model", "ranges", threads=1).feeds == 1


def test_each_model_gets_a_folder_of_its_own():
    for path in ("text/net.onnx", "image/net.onnx", "cache/0123abcd", "brief.onnx"):
        save_model(path)
    Path("linked.onnx").symlink_to("cache/0123abcd")
    result = recorded("""
        import pathlib
        content = open("model.onnx", "rb").read()
        models = "text/net.onnx", pathlib.Path("image/net.onnx"), "linked.onnx", content, "brief.onnx"
        sessions = [open_model(model) for model in (*models, "./text/../text/net.onnx", content)]
        open_model("model.onnx")
        os.remove("brief.onnx")
        os.chdir("cache")
        for number, session in enumerate(sessions):
            session.run(None, {"x": x(number)})
    """)
    text, image, linked, from_bytes, brief = result.models
    assert [model.folder.name for model in (text, image, linked, brief)] == ["net-text", "net-image", "linked", "brief"]
    assert [values_in(model.folder) for model in result.models] == [[0, 5], [1], [2], [3, 6], [4]]
    assert text.model.samefile("text/net.onnx") and image.model.samefile("image/net.onnx")
    assert from_bytes.model.read_bytes() == Path("model.onnx").read_bytes()
    (note,) = result.notes
    assert "brief.onnx is gone" in note


def test_threads_share_one_sample():
    result = recorded(
        """
        from concurrent.futures import ThreadPoolExecutor
        session = open_model()
        with ThreadPoolExecutor(4) as pool:
            answers = list(pool.map(lambda value: session.run(None, {"x": x(value)})[0][0, 0], range(300)))
        assert answers == list(range(0, 600, 2))
        """,
        max_feeds=10,
    )
    assert len(set(values_in())) == 10 and result.models[0].runs == 300 and result.notes == ()


def test_child_processes_of_every_kind_share_one_sample_however_they_end():
    result = recorded(
        """
        import multiprocessing, subprocess
        def work(first, session=None):
            session = session or open_model()
            for value in range(first, first + 100):
                session.run(None, {"x": x(value)})

        if sys.argv[1:] == ["killed"]:
            work(300)
            os.kill(os.getpid(), 9)
        if __name__ == "__main__":
            work(0, session := open_model())
            for method, arguments in (("fork", (100, session)), ("spawn", (200,))):
                child = multiprocessing.get_context(method).Process(target=work, args=arguments)
                child.start()
                child.join()
            subprocess.run(f"{sys.executable} app.py killed", shell=True)
        """,
        max_feeds=20,
    )
    shares = np.bincount(np.array(values_in()) // 100)
    assert result.models[0].runs == 400 and shares.sum() == 20 and len(shares) == 4 and shares.min() >= 3


def test_the_program_keeps_its_sitecustomize_and_its_path_and_needs_no_qtool(monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import onnxruntime, sys\nsys.modules['qtool'] = None\nMINE = True\n")
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()))
    recorded("""
        import sitecustomize
        assert sitecustomize.MINE and sys.path[1] == os.path.abspath("site")
        open_model().run(None, {"x": x(7)})
    """)
    assert values_in() == [7]


def test_a_python_that_uses_no_onnxruntime_imports_nothing_more(capfd):
    command = [sys.executable, "-c", "import sys; print('numpy' in sys.modules, '_qtool_hook' in sys.modules)"]
    assert qtool.record(command, "feeds").exit_code == 0
    assert capfd.readouterr() == ("False False\n", "")
