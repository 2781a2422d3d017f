"""The vision tower: when it loads, how its images are read and kept, its fused form, and its overflow in fp16."""

import dataclasses
import functools
import threading
from concurrent.futures import wait

import image_rows
import multimodal
import pytest
import tiny
import tiny_vision
import torch
from safetensors.torch import load_file, save_file

from fa2_recipes.batching.sequences import Media
from fa2_recipes.errors import GuardError, InputError
from fa2_recipes.execution import image_reader
from fa2_recipes.execution.feature_cache import FeatureCache
from fa2_recipes.execution.forward import Forward
from fa2_recipes.execution.images import Images
from fa2_recipes.fused import qwen_tower
from fa2_recipes.inspection.architecture import base_of
from fa2_recipes.models import families, vision_tower
from fa2_recipes.ops import glu, rotary
from fa2_recipes.precision.policy import frozen_weights
from fa2_recipes.system import hardware

SIZES = [(40, 24, 0), (16, 48, 1), (56, 56, 2)]


@pytest.fixture(scope="module")
def vision_of(tmp_path_factory):
    return functools.cache(lambda family: tiny_vision.save_model(tmp_path_factory.mktemp(family), family))


def media_for(folder, sizes=SIZES):
    return image_rows.example(folder, sizes).sequence.media


def test_text_rows_load_no_tower_and_the_first_image_leaves_the_adapter_off(vision_of, monkeypatch):
    for family in ("smolvlm", tiny_vision.OTHER):
        folder = vision_of(family)
        forward, twin = Forward(image_rows.load(folder), torch.float32), tiny_vision.load(folder)
        text, shown = image_rows.example(folder), image_rows.example(folder, SIZES[:1])
        with torch.no_grad(), forward.without_adapter():
            with monkeypatch.context() as patch:
                patch.delattr(vision_tower, "read")
                forward.log_probs(image_rows.rows_of([text]))
            [[found]] = forward.log_probs(image_rows.rows_of([shown]))
            torch.testing.assert_close(found, image_rows.stock_log_probs(twin, shown))
        [[adapted]] = forward.log_probs(image_rows.rows_of([shown]))
        assert not torch.allclose(adapted, found, atol=1e-4)


def test_the_self_check_finds_a_wrong_description_of_images(vision_of, monkeypatch):
    folder = vision_of("gemma3")
    forward, one = Forward(image_rows.load(folder), torch.float32), image_rows.example(folder, SIZES[:1])
    wrong = dataclasses.replace(families.vision_of(forward.base.config), both_ways=lambda _: ())
    monkeypatch.setattr(families, "vision_of", lambda _: wrong)
    with torch.no_grad():
        [[found]] = forward.log_probs(image_rows.rows_of([one]))
        torch.testing.assert_close(found, image_rows.stock_log_probs(image_rows.stock_twin(folder, forward.model), one))
    assert forward.route.path == "padded" and "self-check" in forward.route.reason


def test_a_checkpoint_without_its_tower_is_refused_at_the_first_image(tmp_path):
    folder = tiny_vision.save_model(tmp_path, "smolvlm")
    kept = {
        key: value.clone() for key, value in load_file(tmp_path / "model.safetensors").items() if "connector" not in key
    }
    save_file(kept, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"cannot read images: it has no model\.connector"):
        Forward(image_rows.load(folder), torch.float32).allow_images()


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_a_frozen_tower_computes_in_bf16(vision_of, family):
    base, media = base_of(image_rows.load(vision_of(family))), media_for(vision_of(family), SIZES[:1])
    [found], [wanted] = (Images(base, dtype, fast=True).features(media) for dtype in (torch.bfloat16, torch.float32))
    assert found.dtype == torch.bfloat16
    assert tiny.distance(found, wanted) < 0.1


def test_a_tower_that_is_stored_in_4_bits_is_dequantized(vision_of, tmp_path):
    folders = multimodal.save_in_4_bits(tmp_path, vision_of("llava")), vision_of("llava")
    bases, media = (base_of(image_rows.load(one, method="qlora")) for one in folders), media_for(folders[1], SIZES[:1])
    [found], [wanted] = (Images(base, torch.float32, fast=True).features(media) for base in bases)
    assert 0.01 < tiny.distance(found, wanted) < 0.4


def test_a_full_cache_keeps_its_first_images_and_the_latest():
    cache = FeatureCache(8 * 40)
    for number in range(20):
        cache.put(str(number), torch.full((10,), float(number)))
    assert [number for number in range(20) if str(number) in cache] == [0, 1, 2, 3, 4, 5, 18, 19]
    assert cache.get("18", torch.device("cpu")).tolist() == [18] * 10
    cache.put("20", torch.zeros(10))
    assert "18" in cache and "19" not in cache


def test_images_are_decoded_ahead_in_threads_and_only_so_many(monkeypatch):
    threads = {}

    @dataclasses.dataclass
    class Numbered:
        number: int

        def inputs(self):
            threads[self.number] = threading.current_thread()
            return {"pixel_values": torch.full((25,), float(self.number))}

    monkeypatch.setattr(image_reader, "_MOST_BYTES", 1000)
    reader, media = image_reader.ImageReader(), [Media(0, 1, str(number), Numbered(number)) for number in range(100)]
    reader.expect(media)
    [first] = reader.take(media[:1])
    wait(reader._begun.values())
    assert sorted(threads) == list(range(11))
    assert threading.current_thread() not in threads.values()
    assert [one["pixel_values"][0] for one in (first, *reader.take([media[50], media[3]]))] == [0, 50, 3]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str)
def test_the_fused_tower_gives_the_stock_features_in_one_call(tmp_path, monkeypatch, family, dtype):
    # As in the published towers: heads of 80, and an MLP whose width is no multiple of 8.
    config = tiny_vision.LAYOUTS[family].config
    monkeypatch.setitem(config, "vision_config", config["vision_config"] | dict(hidden_size=160, intermediate_size=100))
    folder = tiny_vision.save_model(tmp_path, family)
    base, media = base_of(image_rows.load(folder, dtype)), media_for(folder, SIZES[:2])
    wanted = Images(base, torch.float32, fast=False).features(media)

    images, calls, attend = Images(base, dtype, fast=True), [], qwen_tower.attend_within
    images.patches_per_call = 10**4
    images.features(media_for(folder, [(16, 16, 9)]))
    monkeypatch.setattr(qwen_tower, "attend_within", lambda *args: calls.append(args) or attend(*args))
    monkeypatch.setattr(rotary, "forward", rotary.forward_kernel)
    found = images.features(media)

    assert len(calls) == base.config.vision_config.depth
    assert tiny.distance(torch.cat(found), torch.cat(wanted)) < (1e-5 if dtype == torch.float32 else 0.05)
    assert all(torch.equal(*pair) for pair in zip(images.features(media), found, strict=True))
    assert len(calls) == base.config.vision_config.depth


@pytest.mark.gpu
def test_encoding_does_not_wait_for_the_gpu(vision_of):
    folder = vision_of("qwen2_5_vl")
    images = Images(base_of(image_rows.load(folder, torch.bfloat16)), torch.bfloat16, fast=True)
    media = media_for(folder)
    images.features(media[:1])
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = images.features(media)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(values.isfinite().all() for values in found)


def test_a_fused_tower_that_is_wrong_is_left_out(vision_of, monkeypatch, capsys):
    base, media = base_of(image_rows.load(vision_of("qwen2_5_vl"))), media_for(vision_of("qwen2_5_vl"))
    monkeypatch.setattr(glu, "forward", lambda gate_up, out: out.zero_())
    found, wanted = (Images(base, torch.float32, fast).features(media) for fast in (True, False))
    torch.testing.assert_close(found, wanted)
    assert "failed its self-check" in capsys.readouterr().err


@pytest.mark.parametrize("train_vision", [False, True])
def test_a_tower_that_overflows_fp16_goes_on_in_fp32(vision_of, train_vision):
    folder = vision_of("smolvlm")
    model, media = image_rows.load(folder, torch.float16, train_vision=train_vision), media_for(folder, SIZES[:1])
    images = Images(base_of(model), torch.float16, fast=True)
    holder = images.tower.holder
    # A norm follows, so the features are small again.
    for layer in (holder.vision_model.encoder.layers[0].mlp.fc1, holder.vision_model.encoder.layers[0].mlp.fc2):
        layer.weight.data *= 1000
    pixels = {name: values.to(hardware.device()) for name, values in media[0].content.inputs().items()}
    assert not holder.get_image_features(**pixels).pooler_output[0].isfinite().all()

    [found] = images.features(media)
    assert found.isfinite().all()
    torch.testing.assert_close(found, holder.get_image_features(**pixels).pooler_output[0])
    assert all(weight.dtype == wanted for _, weight, wanted in frozen_weights(model, torch.float16))

    holder.connector.modality_projection.proj.weight.data *= 1e6
    with pytest.raises(GuardError, match="fp16 cannot hold"):
        images.features(media_for(folder, SIZES[1:2]))
