"""Small architectures with random weights. Each is a module and the kinds of its inputs."""

import timm
import torch
import torchvision
import transformers as tf

SMALL = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 128,
}
TEXT = SMALL | {"vocab_size": 512, "max_position_embeddings": 128, "pad_token_id": 1}
DECODER = TEXT | {"use_cache": False, "num_key_value_heads": 2}
PAIR = {
    "d_model": 64,
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 128 for side in ("encoder", "decoder")},
}
VIT = SMALL | {"image_size": 64, "patch_size": 8, "num_labels": 10}
STAGES = {"depths": [1, 1, 1, 1], "hidden_sizes": [16, 32, 64, 128], "num_labels": 10}
SWIN = {"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4, "image_size": 64}
WAVE = SMALL | {
    "conv_dim": [32, 32, 32],
    "conv_kernel": [10, 3, 3],
    "conv_stride": [5, 4, 4],
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 4,
}
SERIES = {"num_input_channels": 7, "context_length": 96, "patch_length": 12, "patch_stride": 12}
TOKENS, PICTURE, SOUND = "tokens", (1, 3, 64, 64), (1, 4000)


class First(torch.nn.Module):
    """The outputs that a user would export."""

    def __init__(self, model, pick=None):
        super().__init__()
        self.model, self.pick = model, pick

    def forward(self, x, mask=None):
        if self.pick:
            return self.pick(self.model, x)
        made = self.model(x) if mask is None else self.model(x, attention_mask=mask)
        if getattr(made, "pred_boxes", None) is not None:
            return made.logits, made.pred_boxes
        return next(iter(made.values())) if isinstance(made, dict) else made


def of(name, head, inputs, *settings, **more):
    def make():
        values = {key: value for group in (*settings, more) for key, value in group.items()}
        if backbone := values.pop("backbone", None):
            values["backbone_config"] = backbone()
        return First(getattr(tf, name + head)(getattr(tf, f"{name}Config")(**values)))

    return make, inputs


def resnet(kind="ResNetConfig", stages=(2, 3, 4)):
    sizes = {"embedding_size": 16, "hidden_sizes": [16, 32, 64, 128], "depths": [1, 1, 1, 1]}
    return lambda: getattr(tf, kind)(**sizes, out_indices=list(stages))


def dino():
    return tf.Dinov2Config(
        **VIT | {"num_hidden_layers": 4}, out_indices=[1, 2, 3, 4], reshape_hidden_states=False
    )


def from_timm(name, size=64, **options):
    return lambda: First(timm.create_model(name, num_classes=10, **options)), (1, 3, size, size)


def from_torchvision(name, size=64, pick=None, **options):
    def make():
        return First(torchvision.models.get_model(name, num_classes=10, **options), pick)

    return make, (1, 3, size, size)


def heads(model, x):
    """A detector without its NMS."""
    return tuple(model.head(list(model.backbone(x).values())).values())


SEQUENCE, IMAGE, LM = "ForSequenceClassification", "ForImageClassification", "ForCausalLM"
DETECTS, SEGMENTS = "ForObjectDetection", "ForSemanticSegmentation"
DETR = PAIR | {"num_queries": 20, "num_labels": 5}
NO_WEIGHTS = {"weights_backbone": None}

# Each third one is held aside: no rule was made from it.
ARCHITECTURES = {
    "bert": of("Bert", SEQUENCE, TOKENS, TEXT),
    "roberta": of("Roberta", "ForTokenClassification", TOKENS, TEXT, num_labels=9),
    "electra": of("Electra", SEQUENCE, TOKENS, TEXT, embedding_size=32, num_labels=3),
    "distilbert": of("DistilBert", SEQUENCE, TOKENS, TEXT, hidden_dim=128),
    "deberta_v2": of(
        "DebertaV2", "Model", TOKENS, TEXT, relative_attention=True, pos_att_type=["p2c", "c2p"]
    ),
    "albert": of("Albert", "Model", TOKENS, TEXT, embedding_size=32),
    "mpnet": of("MPNet", "Model", TOKENS, TEXT),
    "roformer": of("RoFormer", "Model", TOKENS, TEXT, embedding_size=64),
    "convbert": of("ConvBert", "Model", TOKENS, TEXT, embedding_size=64),
    "modernbert": of(
        "ModernBert", "Model", TOKENS, TEXT, local_attention=8, cls_token_id=0, sep_token_id=2
    ),
    "gpt2": of("GPT2", "LMHeadModel", TOKENS, DECODER),
    "opt": of("OPT", LM, TOKENS, DECODER, ffn_dim=128, word_embed_proj_dim=64),
    "llama": of("Llama", LM, TOKENS, DECODER),
    "bloom": of("Bloom", LM, TOKENS, DECODER),
    "qwen2": of("Qwen2", LM, TOKENS, DECODER),
    "gpt_neox": of("GPTNeoX", LM, TOKENS, DECODER),
    "t5": of("T5", "EncoderModel", TOKENS, TEXT, d_kv=16, d_ff=128),
    "phi": of("Phi", LM, TOKENS, DECODER),
    "clip_text": of("CLIPText", "Model", TOKENS, TEXT, bos_token_id=0, eos_token_id=3),
    "gemma2": of("Gemma2", LM, TOKENS, DECODER, head_dim=16),
    "mt5": of("MT5", "EncoderModel", TOKENS, TEXT, d_kv=16, d_ff=128),
    "vit": of("ViT", IMAGE, PICTURE, VIT),
    "beit": of("Beit", IMAGE, PICTURE, VIT, use_relative_position_bias=True),
    "deit": of("DeiT", IMAGE, PICTURE, VIT),
    "swin": of("Swin", IMAGE, PICTURE, SWIN, num_labels=10),
    "swinv2": of("Swinv2", IMAGE, PICTURE, SWIN, num_labels=10),
    "focalnet": of("FocalNet", IMAGE, PICTURE, STAGES, embed_dim=16, image_size=64),
    "convnextv2": of("ConvNextV2", IMAGE, PICTURE, STAGES),
    "segformer": of("Segformer", SEGMENTS, PICTURE, STAGES, num_attention_heads=[1, 2, 4, 8]),
    "convnext": of("ConvNext", IMAGE, PICTURE, STAGES),
    "poolformer": of("PoolFormer", IMAGE, PICTURE, STAGES),
    "mobilevit": of("MobileViT", IMAGE, PICTURE, hidden_sizes=[32, 48, 64], num_labels=10),
    "pvt": of("Pvt", IMAGE, PICTURE, STAGES, num_attention_heads=[1, 2, 4, 8], image_size=64),
    "depth_anything": of(
        "DepthAnything",
        "ForDepthEstimation",
        PICTURE,
        backbone=dino,
        patch_size=8,
        reassemble_hidden_size=64,
        neck_hidden_sizes=[16, 32, 64, 64],
    ),
    "upernet": of(
        "UperNet",
        SEGMENTS,
        (1, 3, 192, 192),
        backbone=resnet(stages=(1, 2, 3, 4)),
        hidden_size=32,
        use_auxiliary_head=False,
    ),
    "glpn": of("GLPN", "ForDepthEstimation", PICTURE, STAGES, num_attention_heads=[1, 2, 4, 8]),
    "detr": of("Detr", DETECTS, (1, 3, 128, 128), DETR, backbone=resnet()),
    "deformable_detr": of("DeformableDetr", DETECTS, (1, 3, 128, 128), DETR, backbone=resnet()),
    "yolos": of("Yolos", DETECTS, PICTURE, VIT | {"image_size": [64, 64]}, num_detection_tokens=10),
    "rt_detr": of(
        "RTDetr",
        DETECTS,
        (1, 3, 128, 128),
        DETR,
        backbone=resnet("RTDetrResNetConfig"),
        encoder_in_channels=[32, 64, 128],
        decoder_in_channels=[64, 64, 64],
        encoder_hidden_dim=64,
    ),
    "wav2vec2": of("Wav2Vec2", "ForCTC", SOUND, WAVE, vocab_size=29),
    "conditional_detr": of("ConditionalDetr", DETECTS, (1, 3, 128, 128), DETR, backbone=resnet()),
    "wavlm": of("WavLM", "Model", SOUND, WAVE),
    "ast": of(
        "AST", "ForAudioClassification", (1, 100, 64), SMALL, max_length=100, num_mel_bins=64
    ),
    "hubert": of("Hubert", SEQUENCE, SOUND, WAVE, num_labels=12),
    "whisper": of(
        "Whisper", "ForAudioClassification", (1, 80, 200), PAIR, max_source_positions=100
    ),
    "patchtst": of("PatchTST", "ForPrediction", (1, 96, 7), SERIES, d_model=32, ffn_dim=64),
    "patchtsmixer": of("PatchTSMixer", "ForPrediction", (1, 96, 7), SERIES, d_model=32),
    "mobilenetv3": from_timm("mobilenetv3_small_050"),
    "ghostnet": from_timm("ghostnet_050"),
    "lcnet": from_timm("lcnet_050"),
    "edgenext": from_timm("edgenext_xx_small", depths=(1, 2, 2, 2)),
    "xcit": from_timm("xcit_nano_12_p16_224", depth=2),
    "efficientvit": from_timm("efficientvit_b0", 128),
    "eca_resnet": from_timm("ecaresnet26t", layers=(1, 1, 1, 1), channels=(16, 32, 32, 64)),
    "mixer": from_timm("mixer_s16_224", img_size=64),
    "cait": from_timm("cait_xxs24_224", img_size=64, depth=2, embed_dim=64),
    "shufflenet": from_torchvision("shufflenet_v2_x0_5"),
    "squeezenet": from_torchvision("squeezenet1_1"),
    "mnasnet": from_torchvision("mnasnet0_5"),
    "lraspp": from_torchvision("lraspp_mobilenet_v3_large", 128, **NO_WEIGHTS),
    "ssdlite": from_torchvision("ssdlite320_mobilenet_v3_large", 320, heads, **NO_WEIGHTS),
    "regnet": from_torchvision("regnet_y_400mf"),
}
