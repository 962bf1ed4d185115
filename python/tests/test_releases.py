import importlib
import sys
from types import SimpleNamespace

import pytest

from stoker_vllm import releases


@pytest.mark.parametrize("version", ["0.32.0+cpu", "0.34.1", "0.36.0", "0.36.2rc1.dev7+gabc"])
def test_known_releases_pass(version: str) -> None:
    releases.require(version)


@pytest.mark.parametrize("version", ["0.31.9", "0.37.0", "0.320.0", "1.33.0", "0.1.dev5+gabc", "dev"])
def test_another_release_is_refused_before_anything_is_imported_from_it(
    version: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    monkeypatch.delitem(sys.modules, "stoker_vllm.connector", raising=False)
    with pytest.raises(RuntimeError) as refusal:
        importlib.import_module("stoker_vllm.connector")
    assert str(refusal.value) == (
        f"Stoker: this connector works with vLLM 0.32 to 0.36, not {version}; "
        "install one of those, or a newer stoker-vllm, "
        "or set STOKER_VLLM_RELEASE to the release that a build from source was made of"
    )


def test_a_build_from_source_can_be_given_its_release(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("STOKER_VLLM_RELEASE", "0.32")
    releases.require("0.1.dev5+gabc")
