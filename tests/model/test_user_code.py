import json

import pytest

import opscope
from opscope.model.user_code import is_user_file


@pytest.mark.parametrize(
    "path",
    [
        "train.py",
        "models/resnet.py",
        "/home/me/torch/train.py",
        "/home/me/transformers_demo/utils.py",
        r"C:\Users\me\train.py",
        "<stdin>",
        "<ipython-input-3-1a2b>",
        "/tmp/ipykernel_12/345.py",
        "/env/lib/python3.12/site-packages/opscope/capture/demo_script.py",
    ],
)
def test_the_users_files(path):
    assert is_user_file(path)


@pytest.mark.parametrize(
    "path",
    [
        "",
        json.__file__,
        opscope.__file__,
        "/usr/lib/python3/dist-packages/yaml/__init__.py",
        "/opt/conda/lib/python3.10/threading.py",
        r"C:\env\Lib\site-packages\tqdm\std.py",
        r"C:\Python312\Lib\runpy.py",
        "torch/nn/modules/module.py",
        "/src/pytorch/torch/_tensor.py",
        "transformers/trainer.py",
        "threading.py",
        "<frozen importlib._bootstrap>",
        "<eval_with_key>.3",
        "/tmp/torchinductor_me/ab/cab.py",
    ],
)
def test_library_files(path):
    assert not is_user_file(path)
