import random

import pytest
from chips import gpu_nodes, tpu_slices

from whiffletree.engine.parallel.mesh import make_mesh

SLICES = "v4:4x4x4", "v5e:2x2", "v5e:8x8", "v5p:4x4x4", "v5p:8x8x8", "v6e:8x8", "tpu7x:4x4x4"
CLUSTERS = {
    **{f"{nodes} nodes": gpu_nodes(nodes) for nodes in (2, 8)},
    **{topology: tpu_slices(topology) for topology in SLICES},
    **{f"2 of {topology}": tpu_slices(topology, 2) for topology in ("v5e:8x8", "v5p:4x4x4")},
}
SPECS = "", "fsdp=-1,sequence=4", "data=2,fsdp=-1", "fsdp=-1,tensor=2", "fsdp=-1,expert=4"


def each_has_one(attribute, groups):
    return all(len({getattr(device, attribute) for device in group}) == 1 for group in groups)


@pytest.mark.parametrize("cluster", CLUSTERS)
@pytest.mark.parametrize("spec", [*SPECS, "data=-1,sequence=2,tensor=2"])
def test_a_mesh_has_each_device_once_with_sequence_and_tensor_inside_a_host(cluster, spec):
    devices = CLUSTERS[cluster]
    mesh = make_mesh(spec, random.Random(0).sample(devices, len(devices)))
    assert sorted(mesh.devices.flat, key=lambda device: device.id) == devices
    talkative = mesh.shape["sequence"] * mesh.shape["tensor"]
    assert each_has_one("process_index", mesh.devices.reshape(-1, talkative))
    slices = len({device.slice_index for device in devices})
    assert each_has_one("slice_index", mesh.devices.reshape(slices, -1))


def test_with_a_process_for_each_card_tensor_stays_inside_a_node():
    mesh = make_mesh("fsdp=-1,tensor=8", gpu_nodes(2, cards_in_a_process=1)[::-1])
    assert each_has_one("slice_index", mesh.devices.reshape(2, 8))


def test_an_axis_wider_than_a_host_takes_whole_hosts():
    mesh = make_mesh("fsdp=-1,sequence=8", tpu_slices("v5e:8x8"))
    assert each_has_one("process_index", mesh.devices.reshape(-1, 4))


def test_axes_that_may_cross_hosts_follow_a_tpus_rings():
    rows = make_mesh("data=16,fsdp=4", tpu_slices("v5p:4x4x4")).devices.reshape(16, 4)
    for row in rows:
        spans = [len({chip.coords[axis] for chip in row}) for axis in range(3)]
        assert sorted(spans) == [1, 1, 4]


@pytest.mark.parametrize("devices", [gpu_nodes(2), tpu_slices("v5e:2x2"), tpu_slices("v5e:1x1")])
def test_a_mesh_may_leave_devices_out(devices):
    count = max(1, len(devices) - 1)
    assert list(make_mesh(f"data={count}", devices).devices.flat) == devices[:count]
