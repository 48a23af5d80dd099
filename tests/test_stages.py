"""The training stages are separate, and the search runs only when it is needed."""

import subprocess
import sys
from graphlib import TopologicalSorter
from unittest import mock

import grimp
import pytest
from helpers import QUICK

import trainer
from trainer.training import search


def test_the_training_package_has_no_import_cycle():
    graph = grimp.build_graph("trainer", cache_dir=None)
    modules = graph.find_children("trainer.training")
    imports = {name: graph.find_modules_directly_imported_by(name) & modules for name in modules}
    assert set(TopologicalSorter(imports).static_order()) == modules


def test_only_training_imports_torch_and_a_head_needs_no_compiler(shapes, shape_models, tmp_path):
    code = f"""
import sys, trainer
data, model, out = sys.argv[1:]
trainer.find_shortcuts(data, target="shape", size=56, seed=1)
trainer.predict(model, data.replace("shapes.csv", "images/1.png"))
trainer.evaluate(model, data)
trainer.export(model, out + ".onnx")
trainer.audit(out + ".onnx", data, target="shape")
assert "torch" not in sys.modules
trainer.train(data, target="shape", methods=["echo-pd"], out=out, **{QUICK})
assert "torch" in sys.modules and "torch._dynamo" not in sys.modules
"""
    arguments = shapes, shape_models["vanilla"].folder, tmp_path / "models"
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)


@pytest.mark.parametrize(
    ("methods", "expected_count"), [(["vanilla", "lff"], 0), (["vanilla", "echoes", "echo-pd"], 1)]
)
def test_a_run_searches_at_most_once(methods, expected_count, shapes, converted_backbone, tmp_path):
    with mock.patch.object(search, "search_features", wraps=search.search_features) as spy:
        trainer.train(shapes, target="shape", methods=methods, out=tmp_path / "models", **QUICK)
    assert spy.call_count == expected_count
