"""Rows with images give the log-probabilities and gradients that stock transformers gives for each row alone."""

import image_rows
import multimodal
import pytest
import tiny
import tiny_vision
import torch

from fa2_recipes.batching.sequences import Media, TokenSequence
from fa2_recipes.execution.forward import Forward
from fa2_recipes.execution.images import Images
from fa2_recipes.execution.route import ForwardSettings
from fa2_recipes.models import families

QUICK = ("smolvlm", "qwen2_5_vl", "gemma3")
FAMILIES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in tiny_vision.FAMILIES]
# What an image's tokens see in the last layer reaches no text, so a full layer comes before it too.
LAYERS = dict(num_hidden_layers=3, layer_types=["sliding_attention", "full_attention", "full_attention"])


def compare(forward, folder, examples):
    twin = image_rows.stock_twin(folder, forward.model)
    wanted = [image_rows.stock_log_probs(twin, one) for one in examples]
    wanted_gradients = image_rows.gradients(twin, wanted)
    assert not torch.allclose(wanted[0], wanted[1], atol=1e-3), "the image must matter"
    found = [values for (values,) in forward.log_probs(image_rows.rows_of(examples))]
    with forward.running():
        found_gradients = image_rows.gradients(forward.model, found)
    torch.testing.assert_close(found, wanted, atol=2e-5, rtol=1e-5)
    tiny.assert_same_step((0, found_gradients), (0, wanted_gradients))
    return found_gradients


@pytest.mark.parametrize("family", FAMILIES)
def test_each_path_equals_stock_transformers(tmp_path, family):
    folder = tiny_vision.save_model(tmp_path, family, **LAYERS if family in ("gemma3", "gemma4") else {})
    model, examples = image_rows.load(folder), image_rows.mixed(folder)
    for path in ("fused", "packed", "padded"):
        forward = Forward(model, torch.float32, ForwardSettings(fast=path != "padded"))
        # As on a GPU, images share a call of the tower.
        forward.images.patches_per_call = 10**4
        if path == "packed":
            forward.step_down("asked")
        compare(forward, folder, examples)
        assert forward.route.path == path


@pytest.mark.parametrize(
    "family", [FAMILIES[0], *(pytest.param(one, marks=pytest.mark.slow) for one in tiny_vision.FAMILIES[1:])]
)
def test_the_gradients_of_a_trained_tower_equal_stock_transformers(tmp_path, family):
    folder = tiny_vision.save_model(tmp_path, family)
    forward = Forward(image_rows.load(folder, train_vision=True), torch.float32)
    forward.check()
    forward.model.train()
    found = compare(forward, folder, image_rows.mixed(folder)[:4])
    assert forward.route.path == "fused"
    assert {name.split(".")[3] for name in found} > set(families.vision_of(forward.base.config).modules)


@pytest.mark.slow
def test_gemma_4_without_a_tower_equals_stock_transformers(tmp_path):
    """The 12B size projects patches straight into the text model. Its processor needs torchvision."""
    folder = multimodal.save_model(tmp_path, "gemma4_unified", use_bidirectional_attention="vision", **LAYERS)
    token, examples = image_rows.config_of(folder).image_token_id, []
    for seed in range(2):
        places = torch.tensor([[[x, y] for y in range(2) for x in range(3)] + [[-1, -1]] * 2])
        pixels = torch.rand(1, 8, 192, generator=torch.Generator().manual_seed(seed))
        tensors = {"pixel_values": pixels, "image_position_ids": places}
        media = [Media(1, 6, str(seed), image_rows.Drawn(tensors))]
        sequence = TokenSequence.of([5, *[token] * 6, 6, 7], [8, 9, 10], media)
        ids = torch.from_numpy(sequence.ids)[None]
        examples.append(
            image_rows.Example(sequence, tensors | {"input_ids": ids, "mm_token_type_ids": (ids == token).long()})
        )
    forward = Forward(image_rows.load(folder), torch.float32)
    compare(forward, folder, examples)
    assert forward.route.path == "fused"
    assert Images(forward.base, torch.bfloat16, fast=True).features(media)[0].dtype == torch.bfloat16


def test_a_family_without_a_description_takes_the_padded_path_only_for_images(tmp_path):
    folder = tiny_vision.save_model(tmp_path, tiny_vision.OTHER)
    forward, examples = Forward(image_rows.load(folder), torch.float32), image_rows.mixed(folder)
    forward.log_probs(image_rows.rows_of(examples[3:4]))
    assert forward.route.path == "fused"
    compare(forward, folder, examples)
    assert forward.route.path == "padded"
    assert forward.base.model.vision_tower is None
