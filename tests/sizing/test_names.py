"""Which names are sizes."""

import pytest

from colabguard.sizing.names import kind_of, mentions_size


@pytest.mark.parametrize(
    "name",
    [
        "batch_size",
        "BATCH_SIZE",
        "batchSize",
        "--batch-size",
        "bs",
        "train_bs",
        "per_device_train_batch_size",
        "IMS_PER_BATCH",
        "samples_per_gpu",
        "IMAGES_PER_GPU",
        "batch_size_per_card",
        "train_micro_batch_size_per_gpu",
        "mini_batch",
        "bsz",
    ],
)
def test_names_of_a_batch(name):
    assert kind_of(name) == "batch"
    assert mentions_size(f"{name} = 4")


@pytest.mark.parametrize(
    "name",
    [
        "max_batches",
        "batch_normalize",
        "num_batches",
        "batch_idx",
        "test_samples",
        "max_workers",
        "BATCH_SIZE_PER_IMAGE",
        "batch_first",
        "jobs",
        "batch_rank",
        "per_batch",
        "local_rank",
    ],
)
def test_names_that_only_look_alike(name):
    assert kind_of(name) is None
