"""Copies between the host and a device. On a GPU they race with the work that is queued before them."""

import numpy as np
import torch

from beam3r.kernels.transfer import download, fetch, upload

COUNT = 2**20


def keep_busy(device):
    """Queue work that a GPU is still at when the host has gone on."""
    if device.type == "cuda":
        torch.cuda._sleep(10**7)  # clock cycles


def test_uploads_arrive_although_the_host_drops_them_at_once(device):
    keep_busy(device)
    uploaded = [upload(np.full(COUNT, number), device) for number in range(8)]
    assert {(tensor.device.type, tensor.dtype) for tensor in uploaded} == {(device.type, torch.float32)}
    assert [tensor.unique().tolist() for tensor in uploaded] == [[number] for number in range(8)]


def test_a_fetch_waits_for_earlier_work_and_outlives_its_tensor(device):
    waits = []
    for number in range(8):
        values = torch.zeros(COUNT, device=device)
        keep_busy(device)
        waits.append(fetch(values.add_(number)))
        del values  # so that the next round may be given its memory
    assert [np.unique(wait()).tolist() for wait in waits] == [[number] for number in range(8)]


def test_a_fetch_of_a_strided_box_keeps_its_order(device):
    expected = np.arange(210.0).reshape(5, 6, 7)
    np.testing.assert_array_equal(fetch(upload(expected, device)[1:4, ::2].mT)(), expected[1:4, ::2].swapaxes(1, 2))


def test_a_download_gives_each_vector_its_own_values(device):
    vectors = [[1, 2, 3], [], [4]]
    assert [found.tolist() for found in download([upload(vector, device) for vector in vectors])] == vectors
    assert download([]) == []
