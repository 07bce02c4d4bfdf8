import jax
import pytest

from t5x_like.errors import UserError
from t5x_like.models.config import ModelConfig
from t5x_like.models.transformer import Transformer
from t5x_like.runtime.mesh import make_mesh, mesh_sizes, sharded_params


@pytest.mark.parametrize(
    ("spec", "sizes"),
    [
        ("", (4, 8, 1)),
        ("data=2,fsdp=2,tensor=2", (2, 2, 2)),
        (" Tensor = 4 , fsdp=-1", (1, 8, 4)),
    ],
)
def test_a_mesh_on_four_hosts_of_eight_devices(spec, sizes):
    assert mesh_sizes(spec, devices=32, per_host=8) == dict(zip(("data", "fsdp", "tensor"), sizes, strict=True))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("data=64", "needs 64 devices, and 32 were found"),
        ("data=2,data=2", "Name each axis once"),
        ("data=0", "Cannot read 'data=0'"),
        ("2,2", "Cannot read '2'"),
        ("fdsp=2", "Did you mean 'fsdp'"),
        ("data=-1,fsdp=-1", "Only one axis"),
    ],
)
def test_a_wrong_mesh_is_explained(spec, message):
    with pytest.raises(UserError, match=message):
        mesh_sizes(spec, devices=32, per_host=8)


def test_an_axis_that_the_mesh_does_not_divide_stays_whole_with_a_warning(monkeypatch):
    monkeypatch.setattr("t5x_like.runtime.mesh.log.warning", (warnings := []).append)
    model = Transformer(ModelConfig(layers=1, vocab_size=101), "causal_decoder")
    params = sharded_params(model, make_mesh("fsdp=4,tensor=2"))
    assert params["embedding"].sharding.spec == jax.P(None, "fsdp")
    assert warnings == [
        "Mesh axis tensor=2 does not divide the vocab axis (101), so parameters are not split along it."
    ]
