"""Exports current architectures with random weights, as NAME.onnx with NAME_cal.npz and NAME_test.npz.

    python export_architectures.py FOLDER development|first|second [NAME ...]

It needs a Python of its own with torch, torchvision, timm, transformers, ultralytics, onnxscript and scikit-image.
A name that ends in _dyn goes through PyTorch's dynamo exporter, and any other through the older one at opset 17.
Inputs are small and transformers shallow, because Qualcomm's emulator is slow.
`first` and `second` are the two sets of ten that were set aside.
"""

import os
import sys
from functools import partial
from pathlib import Path

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", HF_HUB_OFFLINE="1")
import numpy as np
import torch
from skimage import data

PICTURES = [torch.tensor(one()).permute(2, 0, 1) / 255 for one in (data.astronaut, data.chelsea, data.coffee)]
TEXT = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 256}


def picture(size):
    source = PICTURES[int(torch.randint(len(PICTURES), ()))]
    side = int(torch.randint(150, 300, ()))
    top, left = (int(torch.randint(extent - side, ())) for extent in source.shape[1:])
    crop = source[None, :, top : top + side, left : left + side]
    return {"image": (torch.nn.functional.interpolate(crop, size, mode="bilinear") - 0.45) / 0.225}


def tokens(length=24):
    is_text = torch.arange(length) < torch.randint(length // 2, length + 1, ())
    return {"input_ids": torch.randint(3, 1000, (1, length)), "attention_mask": is_text[None].long()}


def sound(*shape):
    return {"sound": torch.randn(1, *shape)}


class FirstOutput(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *inputs):
        result = self.inner(*inputs)
        while not isinstance(result, torch.Tensor):
            result = next(iter(result.values())) if isinstance(result, dict) else result[0]
        return result


def timm(name, size=96, **options):
    import timm

    return timm.create_model(name, num_classes=100, **options), partial(picture, size)


def vision(name, size=96, **options):
    import torchvision

    return torchvision.models.get_model(name, num_classes=20, **options), partial(picture, size)


def transformer(kind, draw, **options):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **options)
    return transformers.AutoModel.from_config(config), draw


def text(kind, **options):
    return transformer(kind, tokens, vocab_size=1000, pad_token_id=0, use_cache=False, **options)


def yolo(name):
    from ultralytics import YOLO

    module = YOLO(f"{name}.yaml").model
    for part in module.modules():
        if hasattr(part, "export"):
            part.export, part.format = True, "onnx"
    return module, partial(picture, 128)


DEVELOPMENT = {
    "mobilenetv3_small_dyn": lambda: vision("mobilenet_v3_small"),
    "shufflenet_v2": lambda: vision("shufflenet_v2_x0_5"),
    "squeezenet_dyn": lambda: vision("squeezenet1_1"),
    "regnet_y": lambda: vision("regnet_y_400mf"),
    "lraspp": lambda: vision("lraspp_mobilenet_v3_large", weights_backbone=None),
    "mobilenetv4": lambda: timm("mobilenetv4_conv_small"),
    "efficientnet_lite_tf": lambda: timm("tf_efficientnet_lite0"),
    "ghostnetv2": lambda: timm("ghostnetv2_100"),
    "repvit": lambda: timm("repvit_m0_9"),
    "fastvit": lambda: timm("fastvit_t8"),
    "edgenext": lambda: timm("edgenext_xx_small"),
    "mobilevitv2": lambda: timm("mobilevitv2_050", 128),
    "levit": lambda: timm("levit_128s", 112, img_size=112, depth=(1, 1, 1)),
    "poolformerv2": lambda: timm("poolformerv2_s12"),
    "convnextv2": lambda: timm("convnextv2_atto"),
    "swin": lambda: timm("swin_tiny_patch4_window7_224", 56, img_size=56, depths=(2, 2), num_heads=(3, 6)),
    "pvt_v2": lambda: timm("pvt_v2_b0"),
    "gmlp": lambda: timm("gmlp_ti16_224", img_size=96),
    "eva02_dyn": lambda: timm("eva02_tiny_patch14_224", 98, img_size=98, depth=2),
    "xcit": lambda: timm("xcit_nano_12_p16_224", depth=2),
    "bert": lambda: text("bert", **TEXT),
    "distilbert_dyn": lambda: text("distilbert", dim=128, n_layers=2, n_heads=4, hidden_dim=256),
    "llama_dyn": lambda: text("llama", **TEXT, num_key_value_heads=2),
    "clip_vision_dyn": lambda: transformer("clip_vision_model", partial(picture, 96), **TEXT, image_size=96),
    "wav2vec2": lambda: transformer("wav2vec2", partial(sound, 4000), **TEXT, conv_dim=(64,) * 7),
    "yolo11n": lambda: yolo("yolo11n"),
    "yolov8n_seg_dyn": lambda: yolo("yolov8n-seg"),
    "yolov10n": lambda: yolo("yolov10n"),
    "yolov9t": lambda: yolo("yolov9t"),
    "yolo11n_obb": lambda: yolo("yolo11n-obb"),
}
ASIDE = {
    "mnasnet_dyn": lambda: vision("mnasnet0_5"),
    "efficientformerv2": lambda: timm("efficientformerv2_s0", img_size=96),
    "inception_next_dyn": lambda: timm("inception_next_atto", depths=(1, 1, 2, 1), ls_init_value=0.5),
    "rexnet": lambda: timm("rexnet_100"),
    "tiny_vit": lambda: timm("tiny_vit_5m_224", 112, depths=(1, 1, 1, 1)),
    "beit_dyn": lambda: timm("beit_base_patch16_224", img_size=96, depth=2, embed_dim=192, num_heads=3),
    "electra_dyn": lambda: text("electra", **TEXT),
    "ast": lambda: transformer(
        "audio-spectrogram-transformer", partial(sound, 100, 64), **TEXT, max_length=100, num_mel_bins=64
    ),
    "yolo12n": lambda: yolo("yolo12n"),
    "yolov8n_pose_dyn": lambda: yolo("yolov8n-pose"),
}
ASIDE_LATER = {
    "lcnet_dyn": lambda: timm("lcnet_050"),
    "hgnetv2": lambda: timm("hgnetv2_b0"),
    "fasternet": lambda: timm("fasternet_t0"),
    "pit": lambda: timm("pit_ti_224", img_size=96),
    "swiftformer_dyn": lambda: timm("swiftformer_xs"),
    "albert_dyn": lambda: text("albert", **TEXT),
    "qwen2_dyn": lambda: text("qwen2", **TEXT, num_key_value_heads=2),
    "hubert": lambda: transformer("hubert", partial(sound, 4000), **TEXT, conv_dim=(64,) * 7),
    "yolov5n": lambda: yolo("yolov5n"),
    "yolo11n_seg": lambda: yolo("yolo11n-seg"),
}
SETS = {"development": DEVELOPMENT, "first": ASIDE, "second": ASIDE_LATER}


@torch.no_grad()
def export(name, build, folder):
    torch.manual_seed(0)
    inner, draw = build()
    module = FirstOutput(inner).eval()
    samples = [draw() for _ in range(16)]
    arrays = {key: torch.stack([sample[key] for sample in samples]) for key in samples[0]}
    # Without real statistics in each BatchNorm, random weights make the signal vanish or explode.
    for part in module.modules():
        if isinstance(part, torch.nn.modules.batchnorm._BatchNorm):
            part.train().momentum = 1.0
    module(*(values[:, 0] for values in arrays.values()))
    how = (
        {"external_data": False, "verbose": False} if name.endswith("_dyn") else {"dynamo": False, "opset_version": 17}
    )
    torch.onnx.export(module.eval(), (*samples[0].values(),), folder / f"{name}.onnx", input_names=[*arrays], **how)
    for part, chosen in (("cal", slice(12)), ("test", slice(12, None))):
        np.savez(folder / f"{name}_{part}.npz", **{key: values[chosen].numpy() for key, values in arrays.items()})


if __name__ == "__main__":
    folder, chosen, *names = sys.argv[1:]
    Path(folder).mkdir(parents=True, exist_ok=True)
    models = SETS[chosen]
    for name in names or models:
        try:
            export(name, models[name], Path(folder))
            print(name, flush=True)
        except Exception as error:
            print(f"{name} FAILED: {error!r:.300}", flush=True)
